// The seam below the groups. Every call in the library comes down to these two structs.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/core/Stream.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <functional>
#include <memory>
#include <optional>

#include "base/bytes.h"
#include "base/ticks.h"
#include "dist_c10d/errors.h"
#include "dist_c10d/types.h"

namespace at {
class Tensor;
}

namespace dist_c10d {

/// A stretch of a dense tensor. Unlike a view, it costs nothing to make.
struct Block {
  const at::Tensor* tensor = nullptr;
  Bytes bytes;

  size_t size() const { return bytes.size(); }
  Block part(size_t offset, size_t size) const { return {tensor, bytes.subspan(offset, size)}; }
  bool is(const Block& other) const {
    return bytes.data() == other.bytes.data() && size() == other.size();
  }
};

using Blocks = c10::SmallVector<Block, 8>;

enum class Primitive : uint8_t {
  Refusal,  ///< Stands in for a call that this member refused.
  Barrier,
  Broadcast,
  AllGather,
  Gather,
  Scatter,
  AllToAll,
  AllReduce,
  Reduce,
  ReduceScatter,
};

constexpr bool is_reduction(Primitive primitive) { return primitive >= Primitive::AllReduce; }

/// A collective in one form for all: what goes to each member and what comes from each, this one
/// included. A reduction combines what comes, so its `receives` are all one block.
struct Collective {
  Primitive primitive = Primitive::Barrier;
  ReduceOp op = ReduceOp::Sum;
  c10::ScalarType dtype = c10::ScalarType::Byte;
  int root = 0;
  /// What each member's input to a sum is first multiplied by, if the backend `premultiplies`.
  const at::Tensor* premultiplier = nullptr;
  /// By group rank. A block that is sent overlaps none that is received, unless it is both this
  /// member's own send and its own receive, or the backend `swaps_in_place`.
  Blocks sends;
  Blocks receives;
  /// Tensors whose shapes must agree too: for each, its extents and then `~dtype`.
  c10::IntArrayRef shapes;
  /// The user's name for the call; for a refusal, the reason.
  const char* name = "";
  Duration timeout{};
};

inline constexpr int kAnySource = -1;

struct Message {
  bool is_send = false;
  int peer = kAnySource;  ///< A group rank.
  int64_t tag = 0;
  c10::ScalarType dtype = c10::ScalarType::Byte;
  Block block;
  Duration timeout{};
};

/// Told the group rank at the other end, and the error, if there was one.
using MessageCallback = std::function<void(int peer, const std::exception_ptr& error)>;

class Backend {
 public:
  struct Traits {
    /// Its waits call `poll_interrupt`, so an interpreter's main thread may make them.
    bool polls_interrupts = false;

    /// In an all-to-all, the block that goes to a member may be the one that comes from it.
    bool swaps_in_place = false;

    /// It keeps its own failure behaviour: its errors leave the group usable, and `interrupt` may
    /// not end its calls.
    bool is_foreign = false;

    /// `run_together` is quicker than packing the tensors into one.
    bool coalesces = false;
  };

  explicit Backend(Traits traits) : traits_(traits) {}
  virtual ~Backend() = default;
  Traits traits() const { return traits_; }

  /// Blocks or, on a GPU, orders the current stream after the call. One runs at a time. Returns the
  /// time spent waiting for late members.
  virtual Ticks run(const Collective& collective) = 0;

  /// For reductions or gathers of one kind, of which none writes what another reads.
  virtual void run_together(c10::ArrayRef<Collective> collectives) {
    for (const Collective& collective : collectives) run(collective);
  }
  virtual bool premultiplies(c10::ScalarType /*dtype*/) const { return false; }
  /// Blocks until what `run` has written on this device can be read, or throws.
  virtual void synchronize(c10::Device /*device*/) {}

  /// Has `chore` run in each collective at the moment when it could only wait for the others, where
  /// a few nanoseconds of work are free. Returns false if the backend is too slow for that to
  /// matter.
  virtual bool use_idle_moments(const std::function<void()>& /*chore*/) { return false; }

  /// Starts a message; these keep the order in which they were posted. `done` may run at once.
  virtual void post(const Message& message, MessageCallback done) = 0;
  /// Completes a message on this thread, if it can, and returns the group rank at the other end.
  virtual std::optional<int> try_transfer(const Message& message) = 0;
  /// No message will follow those posted, so the members should not wait for one.
  virtual void finish_sending() {}

  /// Makes present and future calls throw. Any thread may call it, and it may take a while.
  virtual void interrupt() = 0;
  /// Lets go of connections, threads and memory, once calls have ended or been interrupted.
  virtual void close() = 0;

 private:
  Traits traits_;
};

/// A backend that launches its calls on the current GPU stream.
class GpuBackend : public Backend {
 public:
  /// Where a peer is asked for, this stands for the group's collectives.
  static constexpr int kEveryone = -2;

  /// Something went wrong that names no member. It is often the echo of a death.
  struct Fault : std::runtime_error {
    Fault(ErrorKind kind, const std::string& symptom) : std::runtime_error(symptom), kind(kind) {}
    ErrorKind kind;
  };

  using Backend::Backend;

  /// Its waits on the CPU call `check_group`, which throws once the group has failed.
  virtual void start(std::function<void()> check_group) = 0;

  // These throw `Unavailable`, before a call takes its place.
  virtual void check_can(std::optional<ReduceOp> op, c10::Device device) = 0;
  virtual void check_can(const Message& message, c10::Device device) = 0;

  /// The device of its first call, if it has made one.
  virtual std::optional<c10::Device> home() = 0;
  /// A stream that only the calls with this peer use.
  virtual c10::Stream stream_for(int peer, c10::Device device) = 0;
  /// Messages with one peer, which progress together. Returns the group rank at the other end.
  virtual int launch(c10::ArrayRef<Message> messages) = 0;
  /// Throws `Fault` if it knows that its calls with this peer have gone wrong.
  virtual void check_launched(int peer, c10::Device device) = 0;
};

/// What a group runs on.
struct Backends {
  std::string name;
  /// For CPU tensors. Without it they are refused.
  std::shared_ptr<Backend> cpu;
  /// For CUDA tensors. Without it they go through the CPU.
  std::shared_ptr<GpuBackend> gpu;
};

}  // namespace dist_c10d
