#pragma once

#include <c10/util/FunctionRef.h>

#include "base/sequencer.h"
#include "group/hooks.h"
#include "group/spec.h"
#include "group/trace_file.h"
#include "membership/watch.h"

namespace dist_c10d {

class CpuCall;
class LaunchTracker;
struct Launch;

/// One incarnation of a live group. It puts calls in order, runs them on the right backend and
/// thread, turns whatever goes wrong into the group's first cause, and keeps the record.
class Group : public std::enable_shared_from_this<Group> {
 public:
  /// A call's staging and communication. It blocks, and returns the time it waited for others.
  using Job = std::function<Ticks(Backend&)>;
  using JobRef = c10::function_ref<Ticks(Backend&)>;

  struct LaunchOptions {
    /// Run on the group's own stream, and not on the current one.
    bool is_aside = false;
    /// The work's `wait` is for the GPU to finish.
    bool blocks_cpu = false;
    /// The caller's tensors, if it runs aside.
    Tensors used;
    /// Without these there is no work.
    std::optional<Tensors> results;
  };

  Group(GroupSpec spec, Connection connection, std::shared_ptr<Hooks> hooks);
  /// `on_failure` must not block.
  void start(std::function<void()> on_failure);

  const GroupSpec& spec() const { return spec_; }
  const std::string& name() const { return spec_.name; }
  const std::string& backend_name() const { return backends_.name; }
  int rank() const { return spec_.rank; }
  int size() const { return static_cast<int>(spec_.global_ranks.size()); }
  int global_rank(int64_t group_rank) const;
  int group_rank(int64_t global_rank) const;
  /// Throws `WrongShard` unless this is what the handle expects.
  void check_expected(const ProcessGroup& handle) const;

  /// Whether a GPU backend takes this device's tensors. If not, they go through the CPU.
  bool is_on_stream(c10::Device device) const { return !device.is_cpu() && backends_.gpu; }
  GpuBackend& gpu_backend() const { return *backends_.gpu; }
  /// Where calls that have no tensors of the user's take place.
  c10::Device control_device() const;
  /// Throws `Unavailable` if no backend serves the device.
  void check_serves(c10::Device device) const;
  /// Throws the first cause, if the group has failed.
  void check_healthy(const CallInfo& call) const {
    if (watch_->has_failed()) [[unlikely]]
      raise(call, *watch_->cause());
  }

  // Collectives, in collective_runs.cpp. Each takes the next number.

  /// Runs the job on this thread, unless calls are queued or the thread must stay interruptible.
  bool try_run(CallInfo& call, JobRef job);
  Work enqueue(CallInfo call, Job job, Tensors results);
  /// Leaves a refusal in the place of a call that this member would not make.
  void refuse(CallInfo call, const std::string& reason);

  // Messages, in message_runs.cpp. `deliver` runs once the data is in; they give global ranks.

  std::optional<int> try_transfer(const CallInfo& call, const Message& message,
                                  c10::function_ref<void()> deliver);
  Work post(const CallInfo& call, const Message& message, std::function<void()> deliver,
            Tensors results);

  // Both on GPU streams, in gpu_runs.cpp.

  Work launch(CallInfo call, JobRef job, LaunchOptions options);
  /// `transfer` stages the messages, and returns the group rank at their other end.
  Work launch_messages(const CallInfo& call, int peer, MessageCounts counts,
                       c10::function_ref<int(GpuBackend&)> transfer, Tensors tensors);
  /// Blocks until they are finished, and throws if one failed.
  void wait_for_launched_collectives();
  /// The result of a blocking collective, once it is known to be sound.
  at::Tensor read_on_cpu(const at::Tensor& result, const char* call);

  /// Fails the group on every member, and returns once its backends have been told.
  void abort(const std::string& reason);
  /// Returns when pending work has ended, or when the deadline has.
  void finish_pending_work(const Deadline& deadline);
  /// Says goodbye, and lets go of the backends. Work that is still pending fails.
  void close();
  /// Ends the links, after giving the other members up to `linger` to leave too.
  void unlink(Duration linger) { watch_->stop(linger); }

  Watch& watch() const { return *watch_; }
  const std::shared_ptr<Hooks>& hooks() const { return hooks_; }
  std::chrono::system_clock::time_point created() const { return created_; }
  GroupStats stats() const;
  GroupTrace trace() const;

 private:
  struct Outcome {
    std::optional<Cause> error;
    /// Set if the error is an interpreter's interrupt, which the call's own thread throws on.
    std::exception_ptr interrupt;
  };

  Backend& backend_for(c10::Device device) const {
    return is_on_stream(device) ? *backends_.gpu : *backends_.cpu;
  }
  bool may_block_here(const Backend& backend) const {
    return backend.traits().polls_interrupts || !is_interruptible_thread();
  }
  /// The caller holds the turn.
  Outcome execute(const CallInfo& call, JobRef job);
  void begin_record();
  void wait_for_turn(const CallInfo& call);
  /// `job` returns the global rank of a message's source.
  Work start_launch(const CallInfo& call, const std::shared_ptr<Launch>& launch,
                    MessageCounts counts, LaunchOptions options, c10::function_ref<int()> job);
  /// Throws if anything that this process has been told by now fails the group.
  void check_launches();
  Outcome diagnose(const std::exception_ptr& error, const CallInfo& call);
  void record(Recorder::Ticket ticket, const CallInfo& call, Ticks waited, const Outcome& outcome);
  void throw_if_failed(const CallInfo& call, const Outcome& outcome) const;
  [[noreturn]] void raise(const CallInfo& call, const Cause& cause) const;
  std::shared_ptr<CpuCall> make_pending(const CallInfo& call, int peer, Tensors results);

  bool is_idle() const { return sequencer_.turns() == 0 && sends_ == 0 && receives_ == 0; }
  void tell_backends(void (Backend::*what)()) const;
  void interrupt_backends();

  const GroupSpec spec_;
  const Backends backends_;
  const uint64_t id_;
  const std::chrono::system_clock::time_point created_ = std::chrono::system_clock::now();
  const std::shared_ptr<Watch> watch_;
  const std::shared_ptr<Hooks> hooks_;
  /// Null without a backend for GPUs.
  const std::shared_ptr<LaunchTracker> launches_;
  std::unordered_map<int64_t, int> group_ranks_;

  Sequencer sequencer_;
  std::atomic<int64_t> issued_ = 0;
  std::atomic<int> refusals_ = 0;
  /// With the collectives on GPU streams: all that others may be waiting for, apart from turns.
  std::atomic<int> sends_ = 0;
  std::atomic<int> receives_ = 0;
  std::atomic<bool> was_interrupted_ = false;
  std::atomic<bool> is_closed_ = false;
  Recorder recorder_;
  bool has_idle_moments_ = false;

  // These belong to the turn's holder.
  const CallInfo* unrecorded_ = nullptr;
  Recorder::Ticket ticket_{};
  std::shared_ptr<Launch> last_launched_;
  std::shared_ptr<Launch> last_captured_;
};

}  // namespace dist_c10d
