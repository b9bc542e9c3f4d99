#include "backend/cpu/engine.h"

#include <algorithm>

#include "backend/cpu/reduce.h"
#include "backend/header.h"

namespace dist_c10d {
namespace {

// Up to here, a second step costs more than every member reading every other's whole tensor.
constexpr size_t kLargestUnslicedBytes = size_t{16} << 10;

}  // namespace

Engine::Engine(std::unique_ptr<Transport> transport, Members members, int rank)
    : Backend({.polls_interrupts = transport->traits().polls_interrupts, .swaps_in_place = true}),
      transport_(std::move(transport)),
      limits_(transport_->traits()),
      members_(std::move(members)),
      rank_(rank),
      size_(static_cast<int>(members_.size())),
      mailbox_(*transport_, members_, rank),
      headers_(size_),
      parcels_(size_),
      operands_(size_) {}

Ticks Engine::run(const Collective& call) {
  const size_t total = std::max(call.sends[call.root].size(), call.receives[call.root].size());
  if (gains_from_slices(call.primitive, total)) {
    run_in_slices(call, total);
  } else {
    run_directly(call);
  }
  return waited_;
}

bool Engine::gains_from_slices(Primitive primitive, size_t total) const {
  if (total <= kLargestUnslicedBytes || size_ == 1) return false;
  switch (primitive) {
    // Two members send as much either way. Slices halve their arithmetic, but double the steps of
    // a tensor that would fit in one.
    case Primitive::AllReduce:
      return size_ > 2 || !limits_.pays_per_receiver || total >= 2 * limits_.step_bytes;
    case Primitive::Reduce: return size_ > 2;
    case Primitive::Broadcast: return size_ > 2 && limits_.pays_per_receiver;
    default: return false;
  }
}

void Engine::run_directly(const Collective& call) {
  const bool reduces = is_reduction(call.primitive);
  size_t longest = 0;
  size_t offset = 0;
  do {
    const size_t chunk = offset == 0 ? limits_.opening_bytes : limits_.step_bytes;
    for (int peer = 0; peer < size_; ++peer) {
      const Bytes incoming = clip(call.receives[peer].bytes, offset, chunk);
      parcels_[peer] = {.outgoing = clip(call.sends[peer].bytes, offset, chunk),
                        .incoming_size = incoming.size(),
                        .destination = reduces ? nullptr : incoming.data()};
    }
    if (offset == 0) {
      longest = open(call);
    } else {
      transport_->step(parcels_);
    }

    const std::byte* own = parcels_[rank_].outgoing.data();
    const Bytes result = clip(call.receives[rank_].bytes, offset, chunk);
    if (reduces) {
      reduce_incoming(call, own, result);
    } else {
      copy_bytes({own, result.size()}, result.data());
      deliver_incoming();
    }
    offset += chunk;
  } while (offset < longest);
}

void Engine::run_in_slices(const Collective& call, size_t total) {
  const bool reduces = is_reduction(call.primitive);
  const auto contributes = [&](int member) { return reduces || member == call.root; };
  const auto wants = [&](int member) {
    if (call.primitive == Primitive::AllReduce) return true;
    return reduces ? member == call.root : member != call.root;
  };
  const Bytes input = call.sends[call.root].bytes;
  const Bytes output = call.receives[call.root].bytes;

  for (size_t offset = 0; offset < total;) {
    const size_t chunk = offset == 0 ? limits_.opening_bytes : limits_.step_bytes;
    const size_t width =
        std::min(chunk, round_up((total - offset + size_ - 1) / size_, kCacheLine));
    const auto slice = [&](Bytes whole, int member) {
      return clip(whole, offset + member * width, width);
    };
    Bytes mine = slice(output, rank_);
    if (output.empty()) {
      spare_slice_.resize(std::max(spare_slice_.size(), width));
      mine = {spare_slice_.data(), slice(input, rank_).size()};
    }

    for (int peer = 0; peer < size_; ++peer) {
      parcels_[peer] = {.outgoing = slice(input, peer),
                        .incoming_size = contributes(peer) ? mine.size() : 0,
                        .destination = reduces ? nullptr : mine.data()};
    }
    if (offset == 0) {
      open(call);
    } else {
      transport_->step(parcels_);
    }
    if (reduces) {
      reduce_incoming(call, slice(input, rank_).data(), mine);
    } else {
      deliver_incoming();
    }

    for (int peer = 0; peer < size_; ++peer) {
      const Bytes theirs = wants(rank_) ? slice(output, peer) : Bytes();
      parcels_[peer] = {.outgoing = wants(peer) ? mine : Bytes(),
                        .incoming_size = theirs.size(),
                        .destination = theirs.data()};
    }
    transport_->step(parcels_);
    deliver_incoming();
    offset += width * size_;
  }
}

size_t Engine::open(const Collective& call) {
  headers_[rank_] = make_header(call, rank_);
  waited_ = transport_->open(headers_, parcels_);
  if (!all_agree(headers_)) explain_mismatch(call);
  return std::ranges::max_element(headers_, {}, &Header::longest)->longest;
}

void Engine::explain_mismatch(const Collective& call) {
  const std::string own = describe(call, members_);
  std::ranges::fill(parcels_, Parcel{std::as_bytes(std::span(own)), own.size()});
  transport_->step(parcels_);
  std::string all;
  for (int peer = 0; peer < size_; ++peer) {
    all.append(peer == rank_ ? own.data() : reinterpret_cast<const char*>(parcels_[peer].incoming),
               own.size());
  }
  throw_mismatch(all, members_);
}

void Engine::reduce_incoming(const Collective& call, const std::byte* own, Bytes result) {
  if (result.empty()) return;
  for (int peer = 0; peer < size_; ++peer) operands_[peer] = parcels_[peer].incoming;
  operands_[rank_] = own;
  reduce_in_order(operands_, result, call.dtype, call.op);
}

void Engine::deliver_incoming() {
  for (int peer = 0; peer < size_; ++peer) {
    const Parcel& parcel = parcels_[peer];
    if (peer != rank_) copy_bytes({parcel.incoming, parcel.incoming_size}, parcel.destination);
  }
}

void Engine::close() {
  transport_->interrupt();  // A receive from any source leaves readers waiting on the others.
  mailbox_.wait_until_idle();
  transport_->close();
}

}  // namespace dist_c10d
