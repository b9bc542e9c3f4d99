#include "backend/cpu/schedule.h"

#include <algorithm>
#include <utility>

#include "backend/cpu/reduce.h"
#include "backend/header.h"

namespace dist_c10d {
namespace {

// Up to here, a second step costs more than every member reading every other's whole tensor.
constexpr size_t kLargestUnslicedBytes = size_t{16} << 10;

}  // namespace

Schedule::Schedule(Transport& transport, const Members& members, int rank)
    : transport_(transport),
      limits_(transport.traits()),
      members_(members),
      rank_(rank),
      size_(static_cast<int>(members.size())),
      headers_(size_),
      parcels_(size_),
      operands_(size_) {}

void Schedule::start(const Collective& call) {
  begin(call);
  post(gains_from_slices() ? Step::Scatter : Step::Direct);
}

void Schedule::start_opening(const Collective& call, size_t bytes) {
  limits_.opening_bytes = bytes;
  begin(call);
  post(Step::Head);
}

void Schedule::begin(const Collective& call) {
  call_ = &call;
  is_opening_ = true;
  offset_ = 0;
  total_ = std::max(call.sends[call.root].size(), call.receives[call.root].size());
  headers_[rank_] = make_header(call, rank_);
}

bool Schedule::root_needed_gradient() const {
  return std::ranges::any_of(
      headers_, [](const Header& header) { return (header.signature & kNeedsGradient) != 0; });
}

bool Schedule::gains_from_slices() const {
  if (total_ <= kLargestUnslicedBytes || size_ == 1) return false;
  switch (call_->primitive) {
    // Two members send as much either way.
    case Primitive::AllReduce: return size_ > 2 || total_ >= limits_.halved_bytes;
    case Primitive::Reduce: return size_ > 2;
    case Primitive::Broadcast: return size_ > 2 && limits_.pays_per_receiver;
    default: return false;
  }
}

bool Schedule::advance() {
  if (!transport_.test_step(headers(), parcels_)) return false;
  if (std::exchange(is_opening_, false)) {
    if (!all_agree(headers_)) [[unlikely]] {
      post(Step::Explain);
      return false;
    }
    if (step_ == Step::Direct) total_ = std::ranges::max(headers_, {}, &Header::longest).longest;
  }
  const auto next = finish_step();
  if (next) post(*next);
  return !next;
}

void Schedule::post(Step step) {
  switch (step_ = step) {
    case Step::Direct:
    case Step::Head: plan_direct(); break;
    case Step::Scatter: plan_scatter(); break;
    case Step::Gather: plan_gather(); break;
    case Step::Explain:
      description_ = describe(*call_, members_);
      std::ranges::fill(parcels_,
                        Parcel{std::as_bytes(std::span(description_)), description_.size()});
  }
  transport_.post_step(headers(), parcels_);
}

void Schedule::plan_direct() {
  const bool reduces = is_reduction(call_->primitive);
  for (int peer = 0; peer < size_; ++peer) {
    const Bytes incoming = clip(call_->receives[peer].bytes, offset_, chunk());
    parcels_[peer] = {.outgoing = clip(call_->sends[peer].bytes, offset_, chunk()),
                      .incoming_size = incoming.size(),
                      .destination = reduces ? nullptr : incoming.data()};
  }
}

void Schedule::plan_scatter() {
  const bool reduces = is_reduction(call_->primitive);
  const Bytes input = call_->sends[call_->root].bytes;
  const Bytes output = call_->receives[call_->root].bytes;
  width_ = std::min(chunk(), round_up((total_ - offset_ + size_ - 1) / size_, kCacheLine));
  own_slice_ = slice(output, rank_);
  if (output.empty()) {
    spare_slice_.resize(std::max(spare_slice_.size(), width_));
    own_slice_ = {spare_slice_.data(), slice(input, rank_).size()};
  }
  for (int peer = 0; peer < size_; ++peer) {
    const bool contributes = reduces || peer == call_->root;
    parcels_[peer] = {.outgoing = slice(input, peer),
                      .incoming_size = contributes ? own_slice_.size() : 0,
                      .destination = reduces ? nullptr : own_slice_.data()};
  }
}

void Schedule::plan_gather() {
  const auto wants = [&](int member) {
    if (call_->primitive == Primitive::AllReduce) return true;
    return (call_->primitive == Primitive::Reduce) == (member == call_->root);
  };
  for (int peer = 0; peer < size_; ++peer) {
    const Bytes theirs = wants(rank_) ? slice(call_->receives[call_->root].bytes, peer) : Bytes();
    parcels_[peer] = {.outgoing = wants(peer) ? own_slice_ : Bytes(),
                      .incoming_size = theirs.size(),
                      .destination = theirs.data()};
  }
}

std::optional<Schedule::Step> Schedule::finish_step() {
  const bool reduces = is_reduction(call_->primitive);
  const std::byte* own = parcels_[rank_].outgoing.data();
  switch (step_) {
    case Step::Direct:
    case Step::Head: {
      const Bytes result = clip(call_->receives[rank_].bytes, offset_, chunk());
      if (reduces) {
        reduce_incoming(own, result);
      } else {
        copy_bytes({own, result.size()}, result.data());
        deliver_incoming();
      }
      offset_ += chunk();
      return offset_ < total_ && step_ == Step::Direct ? std::optional(step_) : std::nullopt;
    }
    case Step::Scatter:
      reduces ? reduce_incoming(own, own_slice_) : deliver_incoming();
      return Step::Gather;
    case Step::Gather:
      deliver_incoming();
      offset_ += width_ * size_;
      return offset_ < total_ ? std::optional(Step::Scatter) : std::nullopt;
    case Step::Explain: break;
  }
  throw_explained();
}

void Schedule::throw_explained() const {
  std::string all;
  for (int peer = 0; peer < size_; ++peer) {
    const auto* theirs = reinterpret_cast<const char*>(parcels_[peer].incoming);
    all.append(peer == rank_ ? description_.data() : theirs, description_.size());
  }
  throw_mismatch(all, members_);
}

void Schedule::reduce_incoming(const std::byte* own, Bytes result) {
  if (result.empty()) return;
  for (int peer = 0; peer < size_; ++peer) operands_[peer] = parcels_[peer].incoming;
  operands_[rank_] = own;
  reduce_in_order(operands_, result, call_->dtype, call_->op);
}

void Schedule::deliver_incoming() {
  for (int peer = 0; peer < size_; ++peer) {
    const Parcel& parcel = parcels_[peer];
    if (peer != rank_) copy_bytes({parcel.incoming, parcel.incoming_size}, parcel.destination);
  }
}

}  // namespace dist_c10d
