#pragma once

#include <vector>

#include "backend/backend.h"
#include "base/member.h"
#include "transport/transport.h"

namespace dist_c10d {

/// Takes one collective at a time through its steps. It owns the algorithms, the check that members
/// agree, and the arithmetic, so every transport gives the same bits and the same errors.
class Schedule {
 public:
  static constexpr bool kSwapsInPlace = true;

  Schedule(Transport& transport, const Members& members, int rank);

  /// Posts the first step. `call` must last until `advance` has returned true, or thrown.
  void start(const Collective& call);
  /// The same, but the call ends after that step, which has up to `bytes` of each block.
  void start_opening(const Collective& call, size_t bytes);
  /// If the posted step is complete, uses it and posts the next. True if there is none.
  bool advance();
  bool is_opening() const { return is_opening_; }
  bool root_needed_gradient() const;

 private:
  enum class Step : uint8_t {
    /// Every member sends a chunk of each block straight to its receiver.
    Direct,
    /// The same, but no other follows.
    Head,
    // For a tensor that several members want, or that several contribute to. Each member takes on a
    // slice, and then passes it to the others, so that none sends more than in a ring.
    Scatter,
    Gather,
    /// The members disagree, and tell each other what they called.
    Explain,
  };

  void begin(const Collective& call);
  bool gains_from_slices() const;
  /// Fills in the parcels for the step at `offset_`, and posts it.
  void post(Step step);
  void plan_direct();
  void plan_scatter();
  void plan_gather();
  /// Returns the step that follows, if any does.
  std::optional<Step> finish_step();
  [[noreturn]] void throw_explained() const;

  size_t chunk() const { return offset_ == 0 ? limits_.opening_bytes : limits_.step_bytes; }
  Bytes slice(Bytes whole, int member) const {
    return clip(whole, offset_ + member * width_, width_);
  }
  std::span<Header> headers() { return is_opening_ ? headers_ : std::span<Header>(); }
  /// Combines `own` with the last step's incoming bytes.
  void reduce_incoming(const std::byte* own, Bytes result);
  /// Copies the last step's incoming bytes to their destinations, unless they are there.
  void deliver_incoming();

  Transport& transport_;
  Transport::Traits limits_;
  const Members& members_;
  const int rank_;
  const int size_;

  const Collective* call_ = nullptr;
  Step step_ = Step::Direct;
  bool is_opening_ = false;
  size_t offset_ = 0;
  /// Where the offset ends: the longest block of any member's.
  size_t total_ = 0;
  size_t width_ = 0;
  Bytes own_slice_;

  // Reused from call to call, so that none allocates.
  std::vector<Header> headers_;
  std::vector<Parcel> parcels_;
  std::vector<const std::byte*> operands_;
  std::vector<std::byte> spare_slice_;
  std::string description_;
};

}  // namespace dist_c10d
