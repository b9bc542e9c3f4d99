// Long messages between two ends of one segment, which this thread drives in turns.
#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "transport/shm/shm_transport.h"

namespace dist_c10d::testing {
namespace {

/// One member, which has a message to send and one to receive.
struct End {
  End(const std::shared_ptr<Segment>& segment, int rank, int size, int peer)
      : transport(segment, rank, size, {}), peer(peer) {}

  void prepare(size_t sent_count, size_t received_count) {
    sent.resize(sent_count);
    std::iota(sent.begin(), sent.end(), peer);
    received.assign(received_count, 0);
    has_sent = has_received = false;
  }
  bool send(bool is_receiving) {
    const auto bytes = std::as_bytes(std::span(sent));
    return has_sent = has_sent || transport.send(peer, {.size = bytes.size()}, bytes, is_receiving);
  }
  bool receive() {
    return has_received =
               has_received || transport.receive(peer, std::as_writable_bytes(std::span(received)));
  }

  ShmTransport transport;
  int peer;
  std::vector<int> sent;
  std::vector<int> received;
  bool has_sent = false;
  bool has_received = false;
};

/// The parameter is the group's size, which sets how much room a pair has.
class LongMessage : public ::testing::TestWithParam<int> {
 protected:
  const int size = GetParam();
  const Layout layout{size};
  const std::shared_ptr<Segment> segment =
      std::make_shared<Segment>(Segment::create(layout.total_bytes()), layout.total_bytes());
  End first{segment, size - 2, size, size - 1};
  End second{segment, size - 1, size, size - 2};
};

INSTANTIATE_TEST_SUITE_P(Sizes, LongMessage, ::testing::Values(2, 7, 128));

TEST_P(LongMessage, CrossesAnotherOfAnyLengthWhoeverRunsWhen) {
  std::mt19937 random(size);
  const auto length = [&] { return random() % (size_t{2} << random() % 18); };
  for (int round = 0; round < 100; ++round) {
    const size_t there = length();
    const size_t back = length();
    first.prepare(there, back);
    second.prepare(back, there);
    for (int turns = 0; !first.has_received || !second.has_received; ++turns) {
      ASSERT_LT(turns, 100'000) << "stuck in round " << round;
      End& end = random() % 2 == 0 ? first : second;
      random() % 2 == 0 ? end.send(/*is_receiving=*/!end.has_received) : end.receive();
    }
    ASSERT_TRUE(first.has_sent && second.has_sent);
    ASSERT_EQ(first.received, second.sent);
    ASSERT_EQ(second.received, first.sent);
  }
}

TEST_P(LongMessage, NeedsNoReceiverWhileTheRingCanHoldItEvenWithNoCells) {
  const size_t count = layout.ring_bytes() / 2 / sizeof(int);
  for (int round = 0; round < 10; ++round) {
    first.prepare(count, 0);
    second.prepare(0, count);
    ASSERT_TRUE(first.send(/*is_receiving=*/false));
    ASSERT_TRUE(second.receive());
    ASSERT_EQ(second.received, first.sent);
  }
}

TEST_P(LongMessage, IsAnsweredInTheCellThatItCameIn) {
  const Layout mapped(size, segment->data());
  first.prepare(100, 100);
  second.prepare(100, 100);
  ASSERT_TRUE(first.send(false) && second.receive() && second.send(false));
  const uint8_t cell = mapped.frame(size - 2, size - 1, 0).cell;
  EXPECT_NE(cell, Frame::kInline);
  EXPECT_EQ(mapped.frame(size - 1, size - 2, 0).cell, cell);
}

TEST_P(LongMessage, NeverArrivesIfItsSenderGivesUpHalfway) {
  first.prepare(1'000'000, 0);
  second.prepare(0, 1'000'000);
  EXPECT_FALSE(first.send(/*is_receiving=*/false));
  first.transport.stop(Stop::Abandon);
  for (int turn = 0; turn < 5; ++turn) EXPECT_FALSE(second.receive());
  first.transport.stop(Stop::Close);
  EXPECT_THROW(second.receive(), Disconnected);
}

}  // namespace
}  // namespace dist_c10d::testing
