#pragma once

#include "base/mutex.h"
#include "dist_c10d/process_group.h"

namespace dist_c10d {

/// Averages the gradients of some parameters, pass after pass. Every member sends every bucket, in
/// one order, whatever its own pass reaches.
class GradientBuckets {
 public:
  GradientBuckets(Tensors parameters, int64_t bucket_bytes, ProcessGroup group);

  const Tensors& parameters() const { return parameters_; }

  void begin_pass();
  /// That parameter's gradient is not expected to change again. Any thread may say so.
  void on_ready(size_t parameter);
  /// Sends the rest, and sets each gradient that some member has. Returns whether any member's
  /// `vote` is true.
  bool finish_pass(bool vote);

 private:
  struct Slot {
    size_t bucket = 0;
    /// Where the gradient lies in its bucket.
    at::Tensor place;
    bool is_ready = false;
    // The gradient as it was sent.
    at::Tensor sent;
    int64_t version = 0;
  };
  struct Bucket {
    std::vector<size_t> parameters;
    at::Tensor values;
    size_t unready = 0;
  };

  void add_bucket(std::vector<size_t> members) REQUIRES(mutex_);
  void note_ready(size_t parameter) REQUIRES(mutex_);
  void send(Bucket& bucket) REQUIRES(mutex_);

  const Tensors parameters_;
  const ProcessGroup group_;

  /// Autograd has a thread for each device.
  Mutex mutex_;
  std::vector<Slot> slots_ GUARDED_BY(mutex_);
  std::vector<Bucket> buckets_ GUARDED_BY(mutex_);
  size_t buckets_sent_ GUARDED_BY(mutex_) = 0;
  std::vector<Work> works_ GUARDED_BY(mutex_);
};

}  // namespace dist_c10d
