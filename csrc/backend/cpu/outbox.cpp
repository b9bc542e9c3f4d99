#include "backend/cpu/outbox.h"

#include <utility>

namespace dist_c10d {
namespace {

using enum Envelope::Kind;

// A receiver could not stop a larger one in time. At this size the round trip costs nothing.
constexpr size_t kLargestWholeMessage = size_t{64} << 20;

}  // namespace

Outbox::Item Outbox::take_next() {
  if (!replies_.empty()) [[unlikely]] {
    const Item reply = replies_.front();
    replies_.pop_front();
    return reply;
  }
  Message& send = unsent_.pop();
  const bool must_offer =
      (is_throttled_ || send.block.size() > kLargestWholeMessage) && !is_silent_;
  return {envelope_of(send, must_offer ? Offer : Whole), &send};
}

bool Outbox::advance(Transport& transport, int peer, bool is_receiving, Message*& ended) {
  if (!current_) {
    current_ = take_next();
    // Its acceptance may come before the transport says that it has gone.
    if (current_->envelope.kind == Offer)
      offered_[offers_++] = std::exchange(current_->send, nullptr);
  }
  const auto& [envelope, send] = *current_;
  try {
    if (!transport.send(peer, envelope, send ? send->block.bytes : Bytes(), is_receiving))
      return false;
  } catch (const std::exception&) {
    if (send != nullptr) send->failure = std::current_exception();
    on_silence();
  }
  ended = send;
  current_.reset();
  return true;
}

void Outbox::release(std::map<uint32_t, Message*>::iterator offer) {
  const auto [number, send] = *offer;
  replies_.push_back(
      {{.tag = static_cast<int32_t>(number), .kind = Payload, .size = send->block.size()}, send});
  offered_.erase(offer);
}

void Outbox::on_acceptance(const Envelope& acceptance) {
  if (acceptance.has_room) is_throttled_ = false;
  if (const auto offer = offered_.find(acceptance.tag); offer != offered_.end()) release(offer);
}

void Outbox::on_silence() {
  is_silent_ = true;
  while (!offered_.empty()) release(offered_.begin());
}

void Outbox::abandon(Messages& ended) {
  on_silence();
  if (current_) replies_.push_front(*std::exchange(current_, std::nullopt));
  for (const Item& item : std::exchange(replies_, {})) {
    if (item.send != nullptr) ended.push(*item.send);
  }
  while (!unsent_.empty()) ended.push(unsent_.pop());
}

}  // namespace dist_c10d
