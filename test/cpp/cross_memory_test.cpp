// Long messages between two ends of one segment, which this thread drives in turns.
#include <gtest/gtest.h>

#include <numeric>

#include "transport/shm/shm_transport.h"

namespace dist_c10d::testing {
namespace {

class LongMessage : public ::testing::Test {
 protected:
  LongMessage() { std::iota(sent.begin(), sent.end(), 0); }

  bool send(bool is_receiving = true) {
    return sender.send(1, {.size = sent.size() * sizeof(int)}, std::as_bytes(std::span(sent)),
                       is_receiving);
  }
  bool receive() { return receiver.receive(0, std::as_writable_bytes(std::span(received))); }
  /// Returns how many turns the sender needed.
  int finish() {
    int turns = 1;
    for (bool has_received = false; !send(); ++turns) has_received = has_received || receive();
    return turns;
  }

  const size_t bytes = Layout(2).total_bytes();
  const std::shared_ptr<Segment> segment = std::make_shared<Segment>(Segment::create(bytes), bytes);
  ShmTransport sender{segment, 0, 2, {}};
  ShmTransport receiver{segment, 1, 2, {}};
  std::vector<int> sent = std::vector<int>(1'300'001);
  std::vector<int> received = std::vector<int>(sent.size());
};

TEST_F(LongMessage, IsPulledFromASenderThatIsReceivingToo) {
  EXPECT_LT(finish(), 5);
  EXPECT_EQ(received, sent);
}

TEST_F(LongMessage, MayBeginInFramesAndEndByBeingPulled) {
  EXPECT_FALSE(send(/*is_receiving=*/false));
  EXPECT_LT(finish(), 6);
  EXPECT_EQ(received, sent);
}

TEST_F(LongMessage, GoesInFramesIfItCannotBePulled) {
  EXPECT_FALSE(send());
  auto& remote =
      *reinterpret_cast<RemoteBuffer*>(Layout(2, segment->data()).frame(0, 1, 0).payload());
  remote.proof = nullptr;
  EXPECT_GT(finish(), 10);
  EXPECT_TRUE(receive());
  EXPECT_EQ(received, sent);
}

TEST_F(LongMessage, NeverArrivesIfItsSenderGivesUpHalfway) {
  EXPECT_FALSE(send());
  EXPECT_FALSE(receive());
  sender.abandon();
  for (int turn = 0; turn < 5; ++turn) EXPECT_FALSE(receive());
  sender.close();
  EXPECT_THROW(receive(), Disconnected);
}

}  // namespace
}  // namespace dist_c10d::testing
