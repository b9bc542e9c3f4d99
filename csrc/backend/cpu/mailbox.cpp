#include "backend/cpu/mailbox.h"

#include <algorithm>
#include <utility>

#include "base/limits.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

constexpr int64_t kEndOfStream = -1;  // As a tag; those of users are not negative.

bool accepts(const Message& receive, int source, int64_t tag) {
  return receive.tag == tag && (receive.peer == source || receive.peer == kAnySource);
}

template <class Fn>
std::exception_ptr error_of(Fn fn) {
  try {
    fn();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace

Mailbox::Mailbox(Transport& transport, const Members& members, int rank)
    : transport_(transport), members_(members), rank_(rank), streams_(members.size()) {}

void Mailbox::post(const Message& message, MessageCallback done) {
  if (!message.is_send) return post_receive({message, std::move(done)});
  streams_[message.peer].sends.enqueue([this, message, done = std::move(done)] {
    const auto error = error_of([&] { write(message); });
    streams_[message.peer].sends.end_turn();
    done(message.peer, error);
  });
}

std::optional<int> Mailbox::try_transfer(const Message& message) {
  if (message.peer == kAnySource) return std::nullopt;
  Stream& stream = streams_[message.peer];
  std::optional<std::exception_ptr> outcome;
  if (message.is_send) {
    if (!stream.sends.try_take_turn()) return std::nullopt;
    outcome = error_of([&] { write(message); });
    stream.sends.end_turn();
  } else {
    Lock lock(mutex_);
    if (stream.is_being_read || stream.ended || find_set_aside(message) != set_aside_.end()) {
      return std::nullopt;
    }
    // Only this stream's reader can complete the receive, and that is this thread.
    posted_.push_back({message, [&](int, const std::exception_ptr& error) { outcome = error; }});
    stream.is_being_read = true;
    read_stream(lock, message.peer, [&] { return !outcome; });
    start_reading(message.peer);
  }
  if (*outcome) std::rethrow_exception(*outcome);
  return message.peer;
}

void Mailbox::finish_sending() {
  for (int peer = 0; peer < std::ssize(streams_); ++peer) {
    if (peer != rank_)
      post({.is_send = true, .peer = peer, .tag = kEndOfStream}, [](const auto&...) {});
  }
}

void Mailbox::wait_until_idle() {
  const auto is_idle = [&] {
    const Lock lock(mutex_);
    return std::ranges::none_of(
        streams_, [](const Stream& s) { return s.is_being_read || s.sends.turns() > 0; });
  };
  wait_uninterruptibly(is_idle, kLongestTimeout);
}

void Mailbox::write(const Message& message) {
  Envelope envelope{message.tag, static_cast<int64_t>(message.dtype), message.block.size()};
  transport_.write(message.peer, bytes_of(envelope));
  transport_.write(message.peer, message.block.bytes);
}

void Mailbox::post_receive(Receive receive) {
  const int source = receive.message.peer;
  Lock lock(mutex_);
  if (const auto waiting = find_set_aside(receive.message); waiting != set_aside_.end()) {
    const SetAside message = std::move(*waiting);
    set_aside_.erase(waiting);
    lock.unlock();
    return deliver(message, receive);
  }
  if (const auto error = hopelessness(source)) {
    lock.unlock();
    return receive.done(source, error);
  }
  posted_.push_back(std::move(receive));
  if (source != kAnySource) return start_reading(source);
  for (int peer = 0; peer < std::ssize(streams_); ++peer) start_reading(peer);
}

void Mailbox::start_reading(int source) {
  Stream& stream = streams_[source];
  if (source == rank_ || stream.is_being_read || stream.ended || !is_awaited(source)) return;
  stream.is_being_read = true;
  run_in_background([this, source] {
    Lock lock(mutex_);
    read_stream(lock, source, [&] { return is_awaited(source); });
  });
}

template <class Wanted>
void Mailbox::read_stream(Lock& lock, int source, Wanted wanted) {
  Stream& stream = streams_[source];
  while (!stream.ended && wanted()) {
    const auto error = error_of([&] { read_one(lock, source); });
    if (!lock) lock.lock();
    stream.ended = error;
  }
  while (stream.ended) {
    const auto lost = std::ranges::find_if(posted_, [&](const Receive& receive) {
      const int peer = receive.message.peer;
      return peer == source || (peer == kAnySource && hopelessness(peer));
    });
    if (lost == posted_.end()) break;
    MessageCallback done = std::move(lost->done);
    posted_.erase(lost);
    lock.unlock();
    std::exchange(done, nullptr)(source, stream.ended);
    lock.lock();
  }
  stream.is_being_read = false;
}

/// Returns with the lock in either state. Callbacks run, and are dropped, without it.
void Mailbox::read_one(Lock& lock, int source) {
  lock.unlock();
  Envelope envelope;
  transport_.read(source, bytes_of(envelope));
  if (envelope.tag == kEndOfStream) throw Disconnected(source, "it is shutting down");

  lock.lock();
  auto receive = take_receive(source, envelope.tag);
  lock.unlock();
  if (receive) {
    const auto error = error_of([&] {
      check_fit(envelope, source, receive->message);
      transport_.read(source, receive->message.block.bytes);
    });
    receive->done(source, error);
    if (error) std::rethrow_exception(error);
    return;
  }

  SetAside message{source, envelope, std::vector<std::byte>(envelope.size)};
  transport_.read(source, message.payload);
  lock.lock();
  receive = take_receive(source, envelope.tag);  // It may have been posted meanwhile.
  if (!receive) return set_aside_.push_back(std::move(message));
  lock.unlock();
  deliver(message, *receive);
}

void Mailbox::deliver(const SetAside& message, const Receive& receive) const {
  receive.done(message.source, error_of([&] {
                 check_fit(message.envelope, message.source, receive.message);
                 copy_bytes(message.payload, receive.message.block.bytes.data());
               }));
}

void Mailbox::check_fit(const Envelope& envelope, int source, const Message& buffer) const {
  const auto dtype = static_cast<c10::ScalarType>(envelope.dtype);
  if (dtype == buffer.dtype && envelope.size == buffer.block.size()) return;
  throw Mismatch(members_[source].name(), " sent ", envelope.size / c10::elementSize(dtype), " ",
                 dtype, " elements with tag ", envelope.tag, ", but ", members_[rank_].name(),
                 " expected ", buffer.block.size() / c10::elementSize(buffer.dtype), " ",
                 buffer.dtype, " elements");
}

bool Mailbox::is_awaited(int source) const {
  return std::ranges::any_of(
      posted_, [&](const Receive& r) { return accepts(r.message, source, r.message.tag); });
}

std::optional<Mailbox::Receive> Mailbox::take_receive(int source, int64_t tag) {
  const auto found = std::ranges::find_if(
      posted_, [&](const Receive& r) { return accepts(r.message, source, tag); });
  if (found == posted_.end()) return std::nullopt;
  Receive receive = std::move(*found);
  posted_.erase(found);
  return receive;
}

std::deque<Mailbox::SetAside>::iterator Mailbox::find_set_aside(const Message& message) {
  return std::ranges::find_if(
      set_aside_, [&](const SetAside& m) { return accepts(message, m.source, m.envelope.tag); });
}

std::exception_ptr Mailbox::hopelessness(int source) const {
  if (source != kAnySource) return streams_[source].ended;
  std::exception_ptr reason;
  for (int peer = 0; peer < std::ssize(streams_); ++peer) {
    if (peer == rank_) continue;
    if (!streams_[peer].ended) return nullptr;
    reason = streams_[peer].ended;
  }
  return reason;
}

}  // namespace dist_c10d
