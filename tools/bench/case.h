// One thing to measure, with its buffers' sizes and the values that they must hold.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

namespace dist_c10d::bench {

/// The last two are made of messages, but every rank makes them together too.
enum class Collective : uint8_t {
  AllReduce,
  AllGather,
  ReduceScatter,
  Broadcast,
  AllToAll,
  PingPong,
  Exchange
};

/// In the enum's order.
inline constexpr std::array<std::string_view, 7> kCollectiveNames{
    "all_reduce", "all_gather", "reduce_scatter", "broadcast",
    "all_to_all", "ping_pong",  "exchange"};

struct Case {
  /// Rounds `bytes`, the size of the larger buffer, down to whole parts, but not to nothing.
  Case(Collective collective, int64_t bytes, int64_t element_size, int rank, int ranks);

  std::string_view name() const { return kCollectiveNames[static_cast<size_t>(collective)]; }
  /// Elements in each rank's part of the larger buffer.
  int64_t part() const { return count / ranks; }
  int64_t input_count() const { return collective == Collective::AllGather ? part() : count; }
  int64_t output_count() const { return collective == Collective::ReduceScatter ? part() : count; }
  bool is_of_messages() const {
    return collective == Collective::PingPong || collective == Collective::Exchange;
  }
  /// An exchange goes round a ring.
  int next() const { return (rank + 1) % ranks; }
  int previous() const { return (rank + ranks - 1) % ranks; }
  /// Ping-pong is played in pairs, in which the lower rank serves. An odd one out has no partner.
  int partner() const { return rank ^ 1; }
  bool has_partner() const { return partner() < ranks; }
  bool serves() const { return rank < partner(); }
  /// Bytes over the busiest link per byte of the larger buffer, as nccl-tests reckons it.
  double bus_factor() const;

  /// Whole numbers, small enough for their sums to be exact in every dtype.
  void make_input(std::vector<float>& values) const;
  /// How many elements differ from what one call must give. A broadcast is from rank 0.
  int64_t count_wrong(const std::vector<float>& output) const;

  Collective collective;
  int rank;
  int ranks;
  /// Elements in the larger buffer.
  int64_t count;
};

}  // namespace dist_c10d::bench
