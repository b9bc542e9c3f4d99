#include "backend/cpu/executor.h"

#include "backend/cpu/reduce.h"
#include "backend/header.h"

namespace dist_c10d {
namespace {

/// Copies what came to where it is headed, unless the transport has put it there.
void deliver(const Exchange& exchange) {
  for (const Parcel& parcel : exchange.parcels) {
    if (parcel.destination) copy_bytes({parcel.incoming, parcel.incoming_size}, parcel.destination);
  }
}

}  // namespace

Executor::Executor(Transport& transport, const Members& members, int rank)
    : transport_(transport),
      traits_(transport.traits()),
      members_(members),
      rank_(rank),
      headers_(members.size()),
      operands_(members.size()) {}

[[gnu::flatten]] void Executor::start(const Collective& call) {
  headers_[rank_] = make_header(call, rank_);
  plan_opening(task_.emplace(call, rank_, traits_), opening());
  opening().first.headers = headers_;
  phase_ = Phase::Opening;
  transport_.post(opening().first);
}

bool Executor::root_needed_gradient() const {
  return std::ranges::any_of(
      headers_, [](const Header& header) { return (header.signature & kNeedsGradient) != 0; });
}

[[gnu::flatten]] bool Executor::advance() {
  try {
    return advance_phase();
  } catch (...) {
    // Other transfers may be under way, and the caller is about to get its tensors back.
    if (phase_ != Phase::Explained) transport_.stop(Stop::Abandon);
    throw;
  }
}

bool Executor::advance_phase() {
  if (phase_ == Phase::Running) return advance_pipelines();
  Step& step = opening();
  if (!transport_.test(step.first)) return false;
  if (phase_ == Phase::Explaining) throw_explained();
  if (!all_agree(headers_)) [[unlikely]] {
    start_explaining();
    return false;
  }
  phase_ = Phase::Running;
  compute(step);
  const size_t longest = std::ranges::max(headers_, {}, &Header::longest).longest;
  if (longest <= task_->head && step.second.parcels.empty()) return true;
  start_pipelines(longest);
  return advance_pipelines();
}

[[gnu::noinline]] void Executor::start_explaining() {
  phase_ = Phase::Explaining;
  description_ = describe(task_->call, members_);
  const auto bytes = std::as_bytes(std::span(description_));
  for (Parcel& parcel : opening().first.parcels)
    parcel = {parcel.peer, bytes, bytes.size(), nullptr, bytes.data()};
  transport_.post(opening().first);
}

[[gnu::noinline]] void Executor::throw_explained() {
  phase_ = Phase::Explained;
  std::string all;
  for (const Parcel& parcel : opening().first.parcels)
    all.append(reinterpret_cast<const char*>(parcel.incoming), parcel.incoming_size);
  throw_mismatch(all, members_);
}

[[gnu::noinline]] void Executor::start_pipelines(size_t longest) {
  plan_pipelines(*task_, longest, pipelines_);
  cursors_.resize(std::max(cursors_.size(), pipelines_.size()));
  for (size_t i = 0; i < pipelines_.size(); ++i) {
    Cursor& cursor = cursors_[i];
    cursor.begun = cursor.computed = i == 0 ? 1 : 0;
    cursor.ended = 0;
    const size_t at_once = std::min(pipelines_[i].window, pipelines_[i].steps);
    if (cursor.steps.size() < at_once) cursor.steps.resize(at_once);
  }
  opening().first.headers = {};
  if (!opening().second.parcels.empty()) transport_.post(opening().second);
}

[[gnu::noinline]] bool Executor::advance_pipelines() {
  transport_.progress();
  bool have_ended = true;
  for (size_t i = 0; i < pipelines_.size(); ++i) {
    advance_steps(pipelines_[i], cursors_[i]);
    have_ended &= cursors_[i].ended == pipelines_[i].steps;
  }
  // The pipelines take turns, so that all the links are busy from the start.
  for (bool has_begun = !have_ended; std::exchange(has_begun, false);) {
    for (size_t i = 0; i < pipelines_.size(); ++i)
      has_begun |= begin_step(pipelines_[i], cursors_[i]);
  }
  return have_ended;
}

bool Executor::begin_step(const Pipeline& pipeline, Cursor& cursor) {
  if (cursor.begun == std::min(pipeline.steps, cursor.ended + pipeline.window)) return false;
  Step& step = cursor.steps[cursor.begun % pipeline.window];
  pipeline.plan(*task_, pipeline.origin, cursor.begun++, step);
  transport_.post(step.first);
  return true;
}

void Executor::advance_steps(const Pipeline& pipeline, Cursor& cursor) {
  for (; cursor.computed < cursor.begun; ++cursor.computed) {
    Step& step = cursor.steps[cursor.computed % pipeline.window];
    if (!transport_.test(step.first)) break;
    compute(step);
    if (!step.second.parcels.empty()) transport_.post(step.second);
  }
  for (; cursor.ended < cursor.computed; ++cursor.ended) {
    Exchange& second = cursor.steps[cursor.ended % pipeline.window].second;
    if (!second.parcels.empty() && !transport_.test(second)) break;
    deliver(second);
  }
}

void Executor::compute(Step& step) {
  const Collective& call = task_->call;
  if (step.arithmetic == Step::Arithmetic::None) return deliver(step.first);
  if (step.arithmetic == Step::Arithmetic::Reduce) {
    if (step.result.empty()) return;
    for (const Parcel& parcel : step.first.parcels) operands_[parcel.peer] = parcel.incoming;
    return reduce_in_order(operands_, step.result, call.dtype, call.op);
  }
  if (step.term.empty()) return;
  accumulate(step.partial, step.term, /*is_first=*/rank_ == 0, call.dtype, call.op);
  if (step.arithmetic == Step::Arithmetic::Conclude)
    conclude(step.partial, step.result, task_->size(), call.dtype, call.op);
}

}  // namespace dist_c10d
