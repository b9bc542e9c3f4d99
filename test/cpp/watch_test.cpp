// Orders of events that real processes reach only now and then.
#include "membership/watch.h"

#include <sys/socket.h>

#include <array>

#include "membership/recovery.h"
#include "support.h"

namespace dist_c10d::testing {
namespace {

constexpr Duration kTimeout{20'000};

/// By rank, the overlays of members on one host.
std::vector<std::unique_ptr<Overlay>> link_all(int size) {
  std::vector<std::unique_ptr<Overlay>> overlays(size);
  std::vector<ChannelId> ids(size);
  for (int rank = 0; rank < size; ++rank)
    ids[rank] = (overlays[rank] = std::make_unique<Overlay>())->id();
  for (int one = 0; one < size; ++one) {
    overlays[one]->introduce(ids, Topology(std::vector<uint64_t>(size)), one);
    for (int other = 0; other < one; ++other) {
      std::array<int, 2> ends{};
      EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
      overlays[one]->add_link(other, Link(Descriptor(ends[0])));
      overlays[other]->add_link(one, Link(Descriptor(ends[1])));
    }
  }
  return overlays;
}

/// Three members that have entered collective 1. The last has finished it, and begun to leave.
class OneIsLeaving : public ::testing::Test {
 protected:
  static constexpr int kSize = 3;
  static constexpr int kLeaver = 2;

  void SetUp() override {
    auto overlays = link_all(kSize);
    for (int rank = 0; rank < kSize; ++rank) {
      watches.push_back(
          std::make_shared<Watch>(Members{{0}, {1}, {2}}, rank, std::move(overlays[rank])));
      watches[rank]->start(kTimeout, {});
      watches[rank]->enter(1, kTimeout);
    }
    watches[kLeaver]->finish(1);
    watches[kLeaver]->announce(Notice::Type::Leaving);
  }

  void TearDown() override {
    for (const auto& watch : watches) watch->stop(Duration{0});
  }

  bool comes_to_fail(int rank, Duration within = kTimeout) const {
    return Deadline(within).poll_until([&] { return watches[rank]->has_failed(); });
  }

  std::vector<std::shared_ptr<Watch>> watches;
};

TEST_F(OneIsLeaving, ALostMessageFailsEachMemberOnlyAfterTheCollective) {
  const Cause cause = watches[0]->fail_for_disconnection(kLeaver, "", /*in_collective=*/false);
  EXPECT_EQ(cause.detail, "rank 2 has shut the group down or exited");
  for (const int rank : {0, 1}) {
    EXPECT_FALSE(comes_to_fail(rank, Duration{100}));
    watches[rank]->finish(1);
    ASSERT_TRUE(comes_to_fail(rank));
    EXPECT_EQ(watches[rank]->recovery()->failed_ranks(), std::vector{kLeaver});
  }
}

TEST_F(OneIsLeaving, ALossInTheCollectiveItselfFailsAllAtOnce) {
  watches[0]->fail_for_disconnection(kLeaver, "", /*in_collective=*/true);
  EXPECT_TRUE(watches[0]->has_failed());
  EXPECT_TRUE(comes_to_fail(1));
}

TEST_F(OneIsLeaving, TheNextCollectiveFails) {
  watches[0]->finish(1);
  watches[0]->enter(2, kTimeout);
  ASSERT_TRUE(comes_to_fail(0));
  EXPECT_EQ(watches[0]->recovery()->failed_ranks(), std::vector{kLeaver});
}

// Unless a watch is started, no monitor reads a notice first.

TEST(Launches, OneThatFollowsARefusalIsInDoubtUntilAllHaveRefused) {
  auto overlays = link_all(2);
  Watch early(Members{{0}, {1}}, 0, std::move(overlays[0]));
  Watch late(Members{{0}, {1}}, 1, std::move(overlays[1]));
  const uint64_t before = early.begin_launch({.collective = 1}, {}, kTimeout);
  early.announce_refusal(2, "all_reduce");
  const uint64_t after = early.begin_launch({.collective = 3}, {}, kTimeout);
  EXPECT_FALSE(early.is_in_doubt(before));
  EXPECT_TRUE(early.is_in_doubt(after));
  late.announce_refusal(2, "all_reduce");
  early.catch_up();
  EXPECT_FALSE(early.is_in_doubt(after));
}

TEST(Launches, FramesComeInOrderAndAMalformedOneFailsTheGroup) {
  auto overlays = link_all(2);
  Watch sender(Members{{0}, {1}}, 0, std::move(overlays[0]));
  const auto receiver = std::make_shared<Watch>(Members{{0}, {1}}, 1, std::move(overlays[1]));
  std::string heard;
  receiver->start(kTimeout, {.on_launch_frame = [&](int peer, std::string_view frame) {
                    if (frame.empty()) throw StoreError("nothing");
                    heard += c10::str(peer, frame);
                  }});
  for (const char* frame : {"a", "b", ""}) sender.send_launch_frame(1, frame);
  receiver->catch_up();
  EXPECT_EQ(heard, "0a0b");
  EXPECT_EQ(receiver->cause().value_or(Cause()).detail, "rank 0 sent nothing");
  receiver->stop({});
}

TEST(Launches, OneThatEndsAfterAPeerGaveUpIsNotSound) {
  auto overlays = link_all(2);
  Watch survivor(Members{{0}, {1}}, 0, std::move(overlays[0]));
  Watch quitter(Members{{0}, {1}}, 1, std::move(overlays[1]));
  const uint64_t launch = survivor.begin_launch({.collective = 1}, {}, kTimeout);
  quitter.fail({ErrorKind::Aborted, "rank 1 gave up"});
  ASSERT_FALSE(survivor.has_failed());
  survivor.catch_up();
  EXPECT_EQ(survivor.end_launch(launch).value_or(Cause()).detail, "rank 1 gave up");
}

}  // namespace
}  // namespace dist_c10d::testing
