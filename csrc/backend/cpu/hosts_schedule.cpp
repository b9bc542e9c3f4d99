#include "backend/cpu/hosts_schedule.h"

#include <algorithm>
#include <utility>

namespace dist_c10d {
namespace {

constexpr size_t kWidestElement = 16;

size_t longest(const Blocks& blocks) { return std::ranges::max(blocks, {}, &Block::size).size(); }

}  // namespace

void HostsSchedule::start(const Collective& call) {
  call_ = &call;
  head_ = choose_head(call);
  is_piping_ = false;
  opening_.start_opening(call, head_);
}

size_t HostsSchedule::choose_head(const Collective& call) const {
  const bool differs_by_receiver = call.primitive == Primitive::Scatter ||
                                   call.primitive == Primitive::AllToAll ||
                                   call.primitive == Primitive::ReduceScatter;
  size_t head = transport_.traits().opening_bytes;
  if (differs_by_receiver) head = head / call.sends.size() / kWidestElement * kWidestElement;
  // The opening step would carry every rank's term, where the chain carries one sum.
  return is_reduction(call.primitive) && longest(call.sends) > head ? 0 : head;
}

bool HostsSchedule::has_more() const {
  return std::max(longest(call_->sends), longest(call_->receives)) > head_;
}

bool HostsSchedule::advance() {
  if (!is_piping_) {
    if (!opening_.advance()) return false;
    if (!has_more()) return true;
  }
  return transport_.or_abandon([&] { return advance_pipeline(); });
}

bool HostsSchedule::advance_pipeline() {
  if (!std::exchange(is_piping_, true)) {
    relay_.start(*call_, head_);
    if (is_reduction(call_->primitive)) chain_.start(*call_);
  }
  transport_.progress();
  const bool is_reduced = chain_.advance();
  return relay_.advance() && is_reduced;
}

}  // namespace dist_c10d
