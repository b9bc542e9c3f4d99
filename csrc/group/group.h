#pragma once

#include <c10/util/FunctionRef.h>

#include "base/background.h"
#include "group/callback_queue.h"
#include "group/hooks.h"
#include "group/progress.h"
#include "group/spec.h"

namespace dist_c10d {

class LaunchTracker;
struct Launch;

/// One incarnation of a live group. It puts calls in order, runs them on the right backend,
/// turns whatever goes wrong into the group's first cause, and keeps the record.
class Group final : public std::enable_shared_from_this<Group>, Progress::Owner {
 public:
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
  /// `on_failure` must not block for long.
  void open(std::function<void()> on_failure);

  uint64_t id() const { return id_; }
  /// How many collectives have taken a place in its order.
  int64_t issued() const { return issued_; }
  const GroupSpec& spec() const { return spec_; }
  const std::string& name() const { return spec_.name; }
  const std::string& backend_name() const { return backends_.name; }
  int rank() const { return spec_.rank; }
  int size() const { return static_cast<int>(spec_.global_ranks.size()); }
  int global_rank(int64_t group_rank) const;
  int own_global_rank() const { return spec_.global_ranks[rank()]; }
  int group_rank(int64_t global_rank) const;
  /// Nothing if it is no member.
  std::optional<int> find(Rank member) const;
  bool is_expected_by(const ProcessGroup& handle) const {
    return (handle.expected_rank() < 0 || handle.expected_rank() == rank()) &&
           (handle.expected_size() < 0 || handle.expected_size() == size()) &&
           (!handle.members() || handle.expected_rank() < 0 ||
            *handle.members() == spec_.global_ranks);
  }
  /// Throws `WrongShard` unless it is.
  void check_expected(const ProcessGroup& handle) const;
  /// Throws `WrongShard` unless these two ranks are one member's.
  void check_member(int64_t group_rank, int64_t global_rank) const;

  /// Whether a GPU backend takes this device's tensors. If not, they go through the CPU.
  bool is_on_stream(c10::Device device) const { return !device.is_cpu() && backends_.gpu; }
  /// The same for collectives, which go through the CPU once members are known to share a GPU.
  bool launches_collectives(c10::Device device) const {
    return is_on_stream(device) && !(backends_.cpu && backends_.gpu->members_share_a_gpu());
  }
  /// Whether this device's tensors travel by our own protocol.
  bool has_own_backend(c10::Device device) const {
    return backends_.cpu && !is_on_stream(device) && !is_foreign();
  }
  CpuBackend& cpu_backend() const { return *backends_.cpu; }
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

  /// Holds a call back while the callbacks of earlier collectives may yet make theirs.
  void wait_for_callbacks(bool is_collective) const {
    collective_callbacks_->wait_for_turn(is_collective, spec_.timeout);
  }
  /// Lets this thread read, on this device, what the collectives so far write.
  void wait_for_collectives(c10::Device device);

  // On the CPU, in cpu_runs.cpp. Each collective takes the next number.

  void run(CollectiveRequest& request);
  Work start(std::unique_ptr<CollectiveRequest> request, Tensors results);
  /// Leaves a refusal in the place of a call that this member would not make.
  void refuse(const CallInfo& call, const std::string& reason);
  Work start(std::unique_ptr<MessageRequest> request, Tensors results);
  /// Blocks until all have ended, and throws the first one's error.
  void run(std::span<MessageRequest* const> requests);
  /// As `Progress::try_move`, and keeps the record.
  bool try_move(const char* name, const Message& message);
  Progress& progress() { return *progress_; }

  // On GPU streams, in gpu_runs.cpp.

  Work launch(CallInfo call, c10::function_ref<void()> job, LaunchOptions options);
  /// `transfer` stages the messages, and returns the group rank at their other end.
  Work launch_messages(const CallInfo& call, int peer, MessageCounts counts,
                       c10::function_ref<int(GpuBackend&)> transfer, Tensors tensors);
  /// Whether a collective is unfinished on a GPU, or may have failed there, or a message may yet
  /// be found to disagree.
  bool awaits_launched_collectives() const;
  /// After `close`: throws the group's cause if that spoilt a launch, and no call has raised it.
  void check_launches_were_sound() const;
  /// The result of a blocking collective, once it is known to be sound.
  at::Tensor read_on_cpu(const at::Tensor& result, const char* call);

  /// Fails the group on every member, and returns once its backends have been told.
  void abort(const std::string& reason);
  /// How often that has been called, even after the group had failed.
  int aborts() const { return aborts_; }
  /// Marks it as destroyed, which ends a reconnection that is in progress on another thread.
  void retire();
  bool is_retired() const { return is_retired_; }
  /// The threads that are reconnecting it.
  WaitGroup& reconnections() { return reconnections_; }
  /// Returns when pending work has ended, or when the deadline has.
  void finish_pending_work(const Deadline& deadline);
  /// Says goodbye, and lets go of the backends. Work that is still pending fails.
  void close(bool is_rejoining = false);
  /// Ends the links, after giving the other members up to `linger` to leave too.
  void unlink(Duration linger) { watch_->stop(linger); }

  Watch& watch() const { return *watch_; }
  const std::shared_ptr<Hooks>& hooks() const { return hooks_; }
  /// Grows with each group that this process makes.
  uint64_t serial() const { return serial_; }
  GroupStats stats() const;
  GroupTrace trace() const;

 private:
  struct Outcome {
    std::optional<Cause> error;
    /// Set if the error is an interpreter's interrupt, which the call's own thread throws on.
    std::exception_ptr interrupt;
  };

  /// Such a backend takes the tensors of every device.
  bool is_foreign() const { return backends_.cpu && backends_.cpu->traits().is_foreign; }
  void begin(Request& request, std::atomic<int>& in_flight);
  template <class Kind>
  void wait_for(std::span<Kind* const> requests);
  Work make_work(Request& request, int peer, Tensors results);
  Work start(CollectiveRequest& request, std::atomic<int>& in_flight, Tensors results);
  bool end(Request& request) override;
  void after_ends() override { Hooks::run_postponed(); }
  std::shared_ptr<void> keep_alive() override { return shared_from_this(); }

  void wait_for_turn(const CallInfo& call);
  void follow_launches(c10::Device device);
  /// `job` returns the global rank of a message's source.
  Work start_launch(const CallInfo& call, const std::shared_ptr<Launch>& launch,
                    MessageCounts counts, LaunchOptions options, c10::function_ref<int()> job);
  /// Throws if anything that this process has been told by now fails the group.
  void check_launches();
  Outcome diagnose(const std::exception_ptr& error, const CallInfo& call);
  /// Returns what the hooks are to be told, if there are any.
  [[nodiscard]] std::optional<CompletedCall> record(Recorder::Ticket ticket, const CallInfo& call,
                                                    Clock::duration waited,
                                                    const std::optional<Cause>& error);
  void throw_if_failed(const CallInfo& call, const Outcome& outcome) const;
  [[noreturn]] void raise(const CallInfo& call, const Cause& cause) const;

  /// Whether other members may be waiting for a call of this one's.
  bool owes_calls() const { return collectives_ + launched_ + sends_ != 0; }
  bool is_idle() const { return !owes_calls() && refusals_ + receives_ == 0; }
  /// Advances the calls on the CPU, unless another thread is doing so.
  bool poll() { return !progress_ || progress_->poll(); }
  void tell_backends(void (Backend::*what)()) const;
  void interrupt_backends();

  const GroupSpec spec_;
  const Backends backends_;
  const uint64_t id_;
  static inline std::atomic<uint64_t> last_serial_ = 0;
  const uint64_t serial_ = ++last_serial_;
  const std::chrono::system_clock::time_point created_ = std::chrono::system_clock::now();
  const std::shared_ptr<Watch> watch_;
  const std::shared_ptr<Hooks> hooks_;
  const std::shared_ptr<CallbackQueue> collective_callbacks_ =
      std::make_shared<CallbackQueue>(/*orders_calls=*/true);
  const std::shared_ptr<CallbackQueue> message_callbacks_ =
      std::make_shared<CallbackQueue>(/*orders_calls=*/false);
  /// Null without a backend for GPUs.
  const std::shared_ptr<LaunchTracker> launches_;
  std::unordered_map<int64_t, int> group_ranks_;

  /// Empty without a backend for the CPU.
  std::optional<Progress> progress_;

  std::atomic<int64_t> issued_ = 0;
  // The calls in flight. `launched_` counts the collectives on GPU streams.
  std::atomic<int> collectives_ = 0;
  std::atomic<int> launched_ = 0;
  std::atomic<int> refusals_ = 0;
  std::atomic<int> sends_ = 0;
  std::atomic<int> receives_ = 0;
  /// Done once the backends have been interrupted.
  WaitGroup interruption_{1};
  std::atomic<bool> is_closed_ = false;
  Recorder recorder_;

  /// Some thread has the turn to launch a collective. The other two belong to it.
  std::atomic<bool> is_launching_ = false;
  std::shared_ptr<Launch> last_launched_;
  std::shared_ptr<Launch> last_captured_;

  std::atomic<int> aborts_ = 0;
  WaitGroup reconnections_;
  std::atomic<bool> is_retired_ = false;
};

}  // namespace dist_c10d
