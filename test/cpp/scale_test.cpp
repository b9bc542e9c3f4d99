// Start-up and failure at sizes that no test could run: the real topology, rendezvous and
// membership protocol, with no processes.
#include <gtest/gtest.h>

#include <bitset>
#include <deque>
#include <future>
#include <iostream>
#include <random>

#include "base/wire.h"
#include "membership/protocol.h"
#include "membership/rendezvous.h"
#include "membership/topology.h"
#include "store/c10d_store.h"

namespace dist_c10d::testing {
namespace {

constexpr int kMostRanks = 4096;
constexpr Duration kTimeToMeet{60'000};

/// The most that any one member has.
struct Costs {
  size_t links = 0;
  size_t messages_per_exchange = 0;
};

/// Also checks that an exchange keeps to the links, and brings everything to everyone.
Costs simulate_exchange(const Topology& topology, int size) {
  std::vector<std::vector<Topology::Round>> plans;
  std::vector<std::bitset<kMostRanks>> known(size);
  Costs costs;
  for (int member = 0; member < size; ++member) {
    known[member].set(member);
    size_t messages = 0;
    for (const auto& round : plans.emplace_back(topology.exchange(member)))
      messages += round.tells.size();
    costs = {std::max(costs.links, topology.neighbours(member).size()),
             std::max(costs.messages_per_exchange, messages)};
  }
  for (size_t round = 0; round < plans[0].size(); ++round) {
    const auto before = known;
    int64_t unheard = 0;
    for (int member = 0; member < size; ++member) {
      const auto& [tells, hears] = plans[member][round];
      unheard += std::ssize(tells) - std::ssize(hears);
      for (const int peer : hears) {
        EXPECT_TRUE(topology.are_neighbours(member, peer));
        EXPECT_TRUE(std::ranges::binary_search(plans[peer][round].tells, member));
        known[member] |= before[peer];
      }
    }
    EXPECT_EQ(unheard, 0);
  }
  for (const auto& of_member : known) EXPECT_EQ(of_member.count(), size);
  return costs;
}

/// Leaves out polling, which depends on how long a member waits and not on how many there are: an
/// operation counts once for each key, and a look that finds nothing does not count.
class CountingStore : public StoreView {
 public:
  explicit CountingStore(dist_c10d::Store store) : StoreView(std::move(store), kTimeToMeet) {}

  void set(const std::string& key, const Value& value) override {
    operations.insert("set " + key);
    StoreView::set(key, value);
  }
  Value compareSet(const std::string& key, const Value& expected, const Value& desired) override {
    operations.insert("compare " + key);
    return StoreView::compareSet(key, expected, desired);
  }
  int64_t add(const std::string& key, int64_t amount) override {
    operations.insert("add " + key);
    return StoreView::add(key, amount);
  }
  Value get(const std::string& key) override {
    operations.insert("get " + key);
    return StoreView::get(key);
  }
  bool check(const Keys& keys) override {
    const bool found = StoreView::check(keys);
    if (found) operations.insert("check " + keys.front());
    return found;
  }

  std::set<std::string> operations;
};

/// The store operations of rank 0 and of the last rank. The others' entries are filed for them.
std::pair<size_t, size_t> simulate_rendezvous(int size) {
  const HashStore store;
  const std::vector<int> ranks = all_ranks(size);
  const Credentials credentials = Credentials::of_job(Key::random());
  const auto join = [&](int rank) {
    const auto counted = c10::make_intrusive<CountingStore>(store);
    const Roster roster = (rank == 0 ? lead_rendezvous : follow_rendezvous)(
        Store(connection_to(counted, "the store")), credentials, make_entry(rank, ranks, "auto"),
        ranks, Deadline(kTimeToMeet));
    EXPECT_EQ(std::ssize(roster.entries), size);
    return counted->operations.size();
  };
  auto first = std::async(join, 0);
  auto last = std::async(join, size - 1);
  // Through a view as well, which escapes the slashes of prefixes as theirs do.
  const Store others(
      connection_to(c10::make_intrusive<StoreView>(store, kTimeToMeet), "the store"));
  const Verdict verdict = InvitationJudge(credentials).judge(others.get(Meeting::kInvitation));
  const Meeting meeting(others, verdict.invitation.id, verdict.secret);
  for (int rank = 1; rank < size - 1; ++rank) meeting.file(make_entry(rank, ranks, "auto"));
  return {first.get(), last.get()};
}

TEST(Scale, StartUpGrowsWithAHostsRanksPlusTheHosts) {
  constexpr size_t kPerHost = 8;
  for (const size_t hosts : {4, 64, 512}) {
    const int size = static_cast<int>(hosts * kPerHost);
    std::vector<uint64_t> host_ids(size);
    for (int rank = 0; rank < size; ++rank) host_ids[rank] = rank / kPerHost;
    const auto [links, messages] = simulate_exchange(Topology(host_ids), size);
    const auto [of_first, of_last] = simulate_rendezvous(size);
    std::cout << size << " ranks on " << hosts << " hosts: " << links << " links, " << messages
              << " messages in an exchange; " << of_last << " store operations, and " << of_first
              << " for rank 0\n";
    EXPECT_EQ(links, (kPerHost - 1) + (hosts - 1));
    EXPECT_EQ(messages, 2 * (kPerHost - 1) + (hosts - 1));
    EXPECT_LE(of_last, 10);
    EXPECT_LE(of_first, size + 8);
  }
}

TEST(Scale, AnyPlacementHasARelayForEachPairAndAWitnessForEachMember) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): so that a failure repeats.
  for (int trial = 0; trial < 200; ++trial) {
    const int size = 1 + static_cast<int>(random() % 48);
    const size_t hosts = 1 + random() % 8;
    std::vector<uint64_t> host_ids(size);
    for (uint64_t& id : host_ids) id = std::min(random() % hosts, random() % hosts);
    const Topology topology(host_ids);
    simulate_exchange(topology, size);
    const bool spans_hosts = Placement(host_ids).hosts() > 1;
    for (int one = 0; one < size; ++one) {
      const auto is_far = [&](int other) { return host_ids[other] != host_ids[one]; };
      EXPECT_EQ(std::ranges::any_of(topology.neighbours(one), is_far), spans_hosts);
      for (int other = 0; other < one; ++other) {
        const int hop = topology.next_hop(one, other);
        EXPECT_TRUE(topology.are_neighbours(one, hop));
        if (hop == other) continue;
        EXPECT_TRUE(topology.are_neighbours(hop, other));
        EXPECT_EQ(topology.next_hop(other, one), hop);
      }
    }
  }
}

/// A grid of members that have all entered collective 1, in simulated time.
class Grid : public ::testing::Test {
 protected:
  static constexpr int kPerHost = 8;
  static constexpr int kSize = 16 * kPerHost;
  static constexpr Duration kLimit{1000};

  Grid() {
    for (const int rank : all_ranks(kSize)) members.push_back({rank});
    for (const int rank : all_ranks(kSize)) {
      positions[rank].reached = 1;
      positions[rank].timeout = kLimit;
      const auto send = [this, rank](int peer, const Notice& notice) {
        sent.push_back({rank, peer, notice});
      };
      protocols.emplace_back(members, rank, positions[rank],
                             Protocol::Links{&topology, send, [](int) { return false; },
                                             [] { return std::vector<CallState>(); }});
    }
  }

  void kill(int rank) {
    halted.insert(rank);
    for (const int neighbour : topology.neighbours(rank))
      protocols[neighbour].hang_up(rank, /*is_silent=*/false, now);
  }

  void run_for(Duration time) {
    for (const auto end = now + time; now < end; now += 5 * timing::kShortestTick) {
      for (const int rank : all_ranks(kSize)) {
        if (halted.contains(rank) || protocols[rank].first_cause.in_effect()) continue;
        if (const auto cause = protocols[rank].tick(kLimit, now)) protocols[rank].fail(*cause);
      }
      for (; !sent.empty(); sent.pop_front()) {
        const auto& [from, to, notice] = sent.front();
        if (halted.contains(from) || halted.contains(to) ||
            halted.contains(topology.next_hop(from, to)))
          continue;
        protocols[to].receive(from, notice, now);
        if (notice.type == Notice::Type::Failure) protocols[to].fail(notice.cause);
      }
    }
  }

  /// Of the members that still run. "" stands for none.
  std::set<std::string> causes() const {
    std::set<std::string> all;
    for (const int rank : all_ranks(kSize)) {
      if (!halted.contains(rank))
        all.insert(protocols[rank].first_cause.in_effect().value_or(Cause()).detail);
    }
    return all;
  }

  struct Sent {
    int from;
    int to;
    Notice notice;
  };

  const Topology topology{
      c10::fmap(all_ranks(kSize), [](int rank) -> uint64_t { return rank / kPerHost; })};
  Members members;
  std::array<Position, kSize> positions;
  std::deque<Protocol> protocols;
  std::deque<Sent> sent;
  std::set<int> halted;
  Clock::time_point now = Clock::now();
};

using Causes = std::set<std::string>;

TEST_F(Grid, EveryMemberLearnsOfEveryDeathOnALostHost) {
  std::vector<int> victims = all_ranks(kPerHost);
  for (const int rank : victims) kill(rank);
  run_for(timing::kGraceAfterDeath);
  EXPECT_EQ(causes(), Causes{""});
  run_for(timing::kGraceAfterDeath);
  EXPECT_EQ(causes(), Causes{"rank 0 exited"});
  for (int rank = kPerHost; rank < kSize; ++rank)
    EXPECT_EQ(protocols[rank].recovery.failed_ranks(), victims);
}

TEST_F(Grid, ATimeoutNamesTheLateMemberAndComesNoSooner) {
  positions[77].reached = 0;
  run_for(kLimit);
  EXPECT_EQ(causes(), Causes{""});
  run_for(timing::kWaitForPongs);
  EXPECT_EQ(causes(), Causes{"after 1 s, rank 77 has not arrived at call #1"});
}

TEST_F(Grid, AStoppedRelayIsNamedAndThoseBehindItAreNot) {
  halted.insert(kPerHost);
  run_for(kLimit + 2 * timing::kWaitForPongs);
  EXPECT_EQ(causes(), Causes{"after 1 s, rank 8 does not answer"});
}

}  // namespace
}  // namespace dist_c10d::testing
