// The seam below the groups. Every call in the library comes down to these two structs.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/core/Stream.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <thread>

#include "base/bytes.h"
#include "base/doorbell.h"
#include "base/intrusive_queue.h"
#include "base/limits.h"
#include "dist_c10d/errors.h"
#include "dist_c10d/types.h"
#include "transport/polling.h"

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
  /// What the tensors are, in words that must agree as well.
  std::string_view label;
  /// That of the caller's handle.
  int64_t shard_set = 0;
  /// On the root of a broadcast or a scatter: its tensor needs a gradient, which none will send.
  bool needs_gradient = false;
  /// The user's name for the call; for a refusal, the reason.
  const char* name = "";
  Duration timeout{};
  /// The thread that is blocked in the call, if one is.
  std::thread::id waiter;

  /// What goes to the root or, failing that, what comes from it.
  const Block& any_block() const { return sends[root].tensor ? sends[root] : receives[root]; }
};

/// A copy that owns the shapes and the label, for use after the call has returned.
struct CollectiveCopy : Collective {
  explicit CollectiveCopy(const Collective& original = {})
      : Collective(original), shapes_(shapes.begin(), shapes.end()), label_(label) {
    shapes = shapes_;
    label = label_;
  }
  CollectiveCopy(const CollectiveCopy&) = delete;

 private:
  c10::SmallVector<int64_t, 8> shapes_;
  std::string label_;
};

struct Message {
  bool is_send = false;
  /// A group rank. When a receive from any source ends, this says which it was.
  int peer = kAnyPeer;
  int64_t tag = 0;
  c10::ScalarType dtype = c10::ScalarType::Byte;
  Block block;
  /// The sender's tensor needs a gradient, which none will send. A receive learns it as it ends.
  bool needs_gradient = false;

  /// Set when it ends badly.
  std::exception_ptr failure;
  Message* next = nullptr;
};

using Messages = IntrusiveQueue<Message>;

class Backend {
 public:
  virtual ~Backend() = default;

  /// Makes present and future calls throw. Any thread may call it, and it may take a while.
  virtual void interrupt() = 0;
  /// Lets go of connections, threads and memory, once calls have ended or been interrupted.
  virtual void close() = 0;
};

/// A backend for CPU tensors. It never blocks: the group's progress engine posts calls and advances
/// them, on one thread at a time. What is posted lasts until it has ended.
class CpuBackend : public Backend {
 public:
  struct Traits {
    /// In an all-to-all, the block that goes to a member may be the one that comes from it.
    bool swaps_in_place = false;
    /// It keeps its own failure behaviour: its errors leave the group usable, and `interrupt` may
    /// not end its calls.
    bool is_foreign = false;
  };

  CpuBackend(Traits traits, Polling polling) : traits_(traits), polling_(polling) {}

  /// There is one collective at a time.
  virtual void post(const Collective& collective) = 0;
  /// True once it has ended.
  virtual bool advance_collective() = 0;
  /// Whether some member has yet to reach it.
  virtual bool awaits_members() const { return false; }
  /// The root's `needs_gradient` in the collective that has just ended, if that is known.
  virtual bool root_needed_gradient() const { return false; }

  // Messages keep the order in which they were posted. Those that end are added to `ended`.
  virtual void post(Message& message, Messages& ended) = 0;
  virtual void advance_messages(Messages& ended) = 0;
  /// The short path, for when nothing is pending. It never throws.
  virtual Attempt try_move(const Message& /*message*/) { return Attempt::Declined; }
  /// Ends every message and the collective, for good.
  virtual void abandon(Messages& ended) = 0;

  /// Grows whenever something has moved.
  virtual uint64_t moves() const = 0;

  // Any thread may call these.
  Traits traits() const { return traits_; }
  Polling polling() const { return polling_; }
  /// It rings whenever something may have become able to move.
  virtual Doorbell& doorbell() = 0;
  /// This thread has nothing else to do, so the backend may block it.
  virtual void before_sleep() {}
  /// This member will send no more messages.
  virtual void note_departure(int /*peer*/) {}

 private:
  Traits traits_;
  Polling polling_;
};

class LaunchLedger;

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

  /// Its waits on the CPU call `check_group`, which throws once the group has failed.
  virtual void start(std::function<void()> check_group) = 0;

  // These throw `Unavailable`, before a call takes its place.
  virtual void check_can(std::optional<ReduceOp> op, c10::Device device) = 0;
  virtual void check_can(const Message& message, c10::Device device) = 0;

  /// Orders the current stream after the collectives. Several are reductions or gathers of one
  /// kind, of which none writes what another reads.
  virtual void run(c10::ArrayRef<Collective> collectives) = 0;
  /// Whether running several at once is quicker than packing their tensors into one.
  virtual bool coalesces() const = 0;
  virtual bool premultiplies(c10::ScalarType dtype) const = 0;
  /// Blocks until what `run` has written on this device can be read, or throws.
  virtual void synchronize(c10::Device device) = 0;

  /// Whether a collective has been refused, on every member, because two of them share a GPU.
  virtual bool members_share_a_gpu() const = 0;
  /// The device of its first call, if it has made one.
  virtual std::optional<c10::Device> home() = 0;
  /// A stream that only the calls with this peer use.
  virtual c10::Stream stream_for(int peer, c10::Device device) = 0;
  /// Messages with one peer, which progress together. Returns the group rank at the other end.
  virtual int launch(c10::ArrayRef<Message> messages) = 0;
  /// Throws `Fault` if it knows that its calls with this peer have gone wrong.
  virtual void check_launched(int peer, c10::Device device) = 0;
  /// Where it notes each collective and message that it launches.
  virtual LaunchLedger& ledger() = 0;
};

/// What a group runs on.
struct Backends {
  std::string name;
  /// For CPU tensors. Without it they are refused.
  std::shared_ptr<CpuBackend> cpu;
  /// For CUDA tensors. Without it they go through the CPU.
  std::shared_ptr<GpuBackend> gpu;
};

}  // namespace dist_c10d
