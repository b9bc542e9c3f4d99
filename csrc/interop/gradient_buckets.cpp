#include "interop/gradient_buckets.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "calls/call.h"

namespace dist_c10d {
namespace {

// The bucket that is ready last cannot overlap with anything, so it is a small one.
constexpr int64_t kLastBucketBytes = int64_t{1} << 20;

/// What a member has to say of a gradient once its pass is over.
enum GradientState : uint8_t { NoGradient, WasSent, ChangedSince };

}  // namespace

GradientBuckets::GradientBuckets(Tensors parameters, int64_t bucket_bytes, ProcessGroup group)
    : parameters_(std::move(parameters)), group_(std::move(group)), slots_(parameters_.size()) {
  const MutexLock lock(mutex_);
  struct Filling {
    std::vector<size_t> members;
    int64_t bytes = 0;
  };
  // By dtype, and by the order in which devices appear, which members share.
  std::map<std::pair<at::ScalarType, int64_t>, Filling> filling;
  std::vector<c10::Device> devices;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const at::Tensor& parameter = parameters_[i];
    if (std::ranges::count(devices, parameter.device()) == 0) devices.push_back(parameter.device());
    const int64_t device = std::ranges::find(devices, parameter.device()) - devices.begin();
    Filling& open = filling[{parameter.scalar_type(), device}];
    open.members.push_back(i);
    open.bytes += static_cast<int64_t>(parameter.nbytes());
    if (open.bytes >= (buckets_.empty() ? std::min(bucket_bytes, kLastBucketBytes) : bucket_bytes))
      add_bucket(std::exchange(open, {}).members);
  }
  for (auto& [kind, open] : filling) {
    if (!open.members.empty()) add_bucket(std::move(open.members));
  }
}

void GradientBuckets::add_bucket(std::vector<size_t> members) {
  int64_t elements = 0;
  for (const size_t i : members) elements += parameters_[i].numel();
  const auto allocate = [&] { return at::empty({elements}, parameters_[members[0]].options()); };
  // glibc keeps up to twice the largest block that it has seen freed. Until it has seen this one,
  // it gives the gradients' memory back to the kernel after each step, and the next faults it in.
  allocate();
  const at::Tensor values = allocate();
  int64_t offset = 0;
  for (const size_t i : members) {
    const at::Tensor& parameter = parameters_[i];
    slots_[i].bucket = buckets_.size();
    slots_[i].place = values.narrow(0, offset, parameter.numel()).view(parameter.sizes());
    offset += parameter.numel();
  }
  buckets_.push_back({std::move(members), values});
}

void GradientBuckets::begin_pass() {
  const MutexLock lock(mutex_);
  works_.clear();
  buckets_sent_ = 0;
  for (Slot& slot : slots_) slot.is_ready = false;
  for (Bucket& bucket : buckets_) bucket.unready = bucket.parameters.size();
}

void GradientBuckets::on_ready(size_t parameter) {
  const MutexLock lock(mutex_);
  note_ready(parameter);
}

void GradientBuckets::note_ready(size_t parameter) {
  if (std::exchange(slots_[parameter].is_ready, true)) return;
  --buckets_[slots_[parameter].bucket].unready;
  // Gradients come roughly last parameter first.
  for (; buckets_sent_ < buckets_.size(); ++buckets_sent_) {
    Bucket& next = buckets_.rbegin()[static_cast<int64_t>(buckets_sent_)];
    if (next.unready != 0) return;
    send(next);
  }
}

void GradientBuckets::send(Bucket& bucket) {
  const c10::NoGradGuard no_grad;
  for (const size_t i : bucket.parameters) {
    Slot& slot = slots_[i];
    slot.sent = parameters_[i].grad();
    if (!slot.sent.defined()) {
      slot.place.zero_();
      continue;
    }
    if (slot.sent.layout() != at::kStrided)
      throw InvalidArgument(
          "DataParallel takes only dense gradients; average_gradients takes sparse ones");
    slot.version = slot.sent._version();
    slot.place.copy_(slot.sent);
  }
  works_.push_back(all_reduce(bucket.values, ReduceOp::Avg, {.group = group_, .async_op = true}));
}

bool GradientBuckets::finish_pass(bool vote) {
  const MutexLock lock(mutex_);
  std::vector<uint8_t> own;
  for (size_t i = 0; i < slots_.size(); ++i) note_ready(i);
  for (size_t i = 0; i < slots_.size(); ++i) {
    const at::Tensor& gradient = parameters_[i].grad();
    const at::Tensor sent = std::exchange(slots_[i].sent, {});
    // A backward pass inside this one may have added to it.
    const bool is_same =
        gradient.is_same(sent) && (!sent.defined() || sent._version() == slots_[i].version);
    own.push_back(!is_same ? ChangedSince : sent.defined() ? WasSent : NoGradient);
  }
  own.push_back(vote);
  const at::Tensor agreed = largest_of_all(own, group_, "DataParallel");
  const auto is = [&](GradientState state) {
    return [&agreed, state](size_t i) { return agreed.const_data_ptr<uint8_t>()[i] == state; };
  };

  wait_all(std::exchange(works_, {}));
  for (Bucket& bucket : buckets_) {
    if (std::ranges::any_of(bucket.parameters, is(ChangedSince))) send(bucket);
  }
  wait_all(std::exchange(works_, {}));

  const c10::NoGradGuard no_grad;
  for (size_t i = 0; i < slots_.size(); ++i) {
    slots_[i].sent.reset();
    if (is(NoGradient)(i)) continue;
    at::Tensor& gradient = parameters_[i].mutable_grad();
    if (!gradient.defined()) gradient = at::empty_like(parameters_[i]);
    gradient.copy_(slots_[i].place);
  }
  return agreed.const_data_ptr<uint8_t>()[slots_.size()] != 0;
}

}  // namespace dist_c10d
