// The planners alone, for more members than a machine can run.
#include "backend/cpu/plan.h"

#include <gtest/gtest.h>

#include <map>
#include <numeric>

#include "transport/shm/layout.h"

namespace dist_c10d::testing {
namespace {

using enum Primitive;

constexpr int kRoot = 1;

/// Whether it works on one tensor, in place.
bool is_whole(Primitive primitive) {
  return primitive == Broadcast || primitive == AllReduce || primitive == Reduce;
}

/// Calls over blocks of `bytes`. Nothing reads or writes those, so all members share them.
class Plans {
 public:
  Plans(Primitive primitive, int size, size_t bytes, const Transport::Traits& transport)
      : memory_(std::make_unique_for_overwrite<std::byte[]>(bytes *
                                                            (is_whole(primitive) ? 1 : 2 * size))),
        bytes_(bytes) {
    for (int rank = 0; rank < size; ++rank) {
      const Collective call = make_call(primitive, rank, size);
      const Role role(call, rank, transport);
      std::vector<Pipeline> pipelines;
      plan_pipelines(role, bytes, pipelines);
      for (const auto& [plan, steps, window, origin] : pipelines) {
        for (size_t number = 0; number < steps; ++number) {
          Step step;
          plan(role, origin, number, step);
          note(rank, step.first);
          note(rank, step.second);
        }
      }
    }
  }

  size_t sent(auto counts) const {
    size_t total = 0;
    for (const auto& [way, sizes] : sends) {
      if (counts(get<0>(way), get<1>(way))) total += std::reduce(sizes.begin(), sizes.end());
    }
    return total;
  }
  size_t sent_by(int rank) const {
    return sent([&](int from, int /*to*/) { return from == rank; });
  }

  /// The sizes of what goes from one member to another, by lane and origin, in order.
  using Transfers = std::map<std::tuple<int, int, Lane, int>, std::vector<size_t>>;
  Transfers sends;
  Transfers receives;

  /// What a member would move through shared memory, with a cache line for each flag.
  struct Traffic {
    size_t read = 0;
    size_t written = 0;
    size_t rounds = 0;
  };
  std::map<int, Traffic> traffic;

 private:
  Collective make_call(Primitive primitive, int rank, int size) const {
    const auto block = [&](int index) {
      return Block{.bytes = {&memory_[index * bytes_], bytes_}};
    };
    const bool from_root = primitive == Broadcast || primitive == Scatter;
    const bool to_root = primitive == Reduce || primitive == Gather;
    const bool differs =
        primitive == Scatter || primitive == AllToAll || primitive == ReduceScatter;
    Collective call{.primitive = primitive, .dtype = c10::kFloat, .root = kRoot};
    const auto goes = [&](int from, int to) {
      return (!from_root || from == kRoot) && (!to_root || to == kRoot);
    };
    for (int peer = 0; peer < size; ++peer) {
      const int output = is_whole(primitive) ? 0 : size + (is_reduction(primitive) ? 0 : peer);
      call.sends.push_back(goes(rank, peer) ? block(differs ? peer : 0) : Block());
      call.receives.push_back(goes(peer, rank) ? block(output) : Block());
    }
    return call;
  }

  void note(int rank, const Exchange& exchange) {
    if (exchange.parcels.empty()) return;
    Traffic& own = traffic[rank];
    ++own.rounds;
    own.written += kCacheLine;
    const std::byte* written_last = nullptr;
    for (const Parcel& parcel : exchange.parcels) {
      if (parcel.peer == rank) continue;
      own.read += kCacheLine + parcel.incoming_size;
      if (std::exchange(written_last, parcel.outgoing.data()) != parcel.outgoing.data())
        own.written += parcel.outgoing.size();
      if (!parcel.outgoing.empty())
        sends[{rank, parcel.peer, exchange.lane, exchange.origin}].push_back(
            parcel.outgoing.size());
      if (parcel.incoming_size != 0)
        receives[{parcel.peer, rank, exchange.lane, exchange.origin}].push_back(
            parcel.incoming_size);
    }
  }

  std::unique_ptr<std::byte[]> memory_;
  size_t bytes_;
};

const Transport::Traits kFlat{
    .opening = {1024}, .later = {8192}, .pays_per_receiver = true, .halved_bytes = 65536};

Transport::Traits on_hosts(int size, auto host_of) {
  std::vector<uint64_t> ids(size);
  for (int rank = 0; rank < size; ++rank) ids[rank] = host_of(rank);
  return {.opening = {512, 32}, .later = {8192}, .hosts = Placement(ids)};
}

TEST(Planners, EverySendHasAReceiveOfItsSize) {
  for (const int size : {2, 3, 7, 32}) {
    const auto in_runs = on_hosts(size, [](int rank) { return (rank + 2) / 3; });
    const auto dealt_out = on_hosts(size, [](int rank) { return rank % 2; });
    for (const auto& transport : {kFlat, in_runs, dealt_out}) {
      for (const Primitive primitive :
           {Broadcast, AllGather, Gather, Scatter, AllToAll, AllReduce, Reduce, ReduceScatter}) {
        for (const size_t bytes : {1028, 16388, 70'004}) {
          const Plans plans(primitive, size, bytes, transport);
          EXPECT_FALSE(plans.sends.empty());
          EXPECT_TRUE(plans.sends == plans.receives)
              << int(primitive) << " of " << bytes << " on " << size;
        }
      }
    }
  }
}

TEST(Planners, ALargeReductionSendsNoMoreThanARing) {
  for (const int size : {2, 3, 6, 128}) {
    const size_t bytes = size * size_t{32768};
    const Plans plans(AllReduce, size, bytes, kFlat);
    for (const int rank : {0, size - 1})
      EXPECT_EQ(plans.sent_by(rank), 2 * bytes * (size - 1) / size) << size << " members";
  }
}

TEST(Planners, TheRootOfALargeBroadcastSendsAtMostTwoCopies) {
  constexpr size_t kBytes = 1 << 20;
  EXPECT_LE(Plans(Broadcast, 32, kBytes, kFlat).sent_by(kRoot), 2 * kBytes);
}

TEST(Planners, OnOneHostNoMemberMovesTwiceWhatItMust) {
  constexpr size_t kBytes = 16 << 20;
  const std::map<Primitive, const char*> names = {{AllReduce, "all-reduce"},
                                                  {AllGather, "all-gather"},
                                                  {ReduceScatter, "reduce-scatter"},
                                                  {Broadcast, "broadcast"},
                                                  {AllToAll, "all-to-all"}};
  std::puts("| Call | Ranks | MiB read | At least | MiB written | At least | Rounds |");
  for (const auto& [primitive, name] : names) {
    for (const int size : {8, 32, 128}) {
      const ParcelLimit limit = Layout(size).parcel_limit();
      const Plans plans(primitive, size, is_whole(primitive) ? kBytes : kBytes / size,
                        {.opening = limit, .later = limit});
      Plans::Traffic most;
      for (const auto& [rank, own] : plans.traffic)
        most = {std::max(most.read, own.read), std::max(most.written, own.written), own.rounds};
      const size_t of_others = kBytes - kBytes / size;
      const size_t must_read = primitive == AllReduce   ? 2 * of_others
                               : primitive == Broadcast ? kBytes
                                                        : of_others;
      const size_t must_write = is_whole(primitive)      ? kBytes
                                : primitive == AllGather ? kBytes / size
                                                         : of_others;
      const auto mib = [](size_t bytes) { return static_cast<double>(bytes) / (1 << 20); };
      std::printf("| %s | %d | %.1f | %.1f | %.2f | %.2f | %zu |\n", name, size, mib(most.read),
                  mib(must_read), mib(most.written), mib(must_write), most.rounds);
      EXPECT_GE(most.read, must_read);
      EXPECT_LE(most.read, 2 * must_read);
      EXPECT_GE(most.written, must_write);
      EXPECT_LE(most.written, 2 * must_write);
    }
  }
}

TEST(Planners, ManyMembersSliceEvenASmallReduction) {
  const ParcelLimit limit = Layout(128).parcel_limit();
  const Plans plans(AllReduce, 128, 8192, {.opening = limit, .later = limit});
  EXPECT_LE(plans.traffic.at(0).read, 2 * (8192 + 127 * kCacheLine));
}

TEST(Planners, AReductionCrossesToEachHostOnceEachWay) {
  constexpr size_t kBytes = 1 << 16;
  const Plans plans(AllReduce, 128, kBytes, on_hosts(128, [](int rank) { return rank / 16; }));
  EXPECT_EQ(plans.sent([](int from, int to) { return from / 16 != to / 16; }), kBytes * 2 * 7);
}

}  // namespace
}  // namespace dist_c10d::testing
