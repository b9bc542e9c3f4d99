#include "backend/cpu/mailbox.h"

#include "support.h"

namespace dist_c10d::testing {
namespace {

/// A peer that always has another message ready, until it is throttled or has sent 100 MiB.
struct Flood final : Transport {
  bool send(int /*peer*/, const Envelope& notice, ConstBytes /*payload*/,
            bool /*is_receiving*/) override {
    is_throttled |= notice.kind == Envelope::Kind::Throttle;
    return true;
  }
  const Envelope* peek(int /*peer*/) override {
    return is_throttled || sent >= 100 * kMiB ? nullptr : &envelope;
  }
  bool receive(int /*peer*/, Bytes payload) override {
    sent += payload.size();
    return true;
  }

  Traits traits() const override { return {}; }
  void post(Exchange& /*exchange*/) override {}
  bool test(Exchange& /*exchange*/) override { return false; }
  Doorbell& doorbell() override { return bell; }
  void stop(Stop /*manner*/) override {}

  Doorbell bell;
  Envelope envelope{.size = kMiB};
  size_t sent = 0;
  bool is_throttled = false;
};

TEST(Mailbox, ThrottlesAPeerWithWhichItNeverCatchesUp) {
  Flood peer;
  const Members members(2);
  Mailbox mailbox(peer, members, 0);
  Message on_another_tag{.peer = 1, .tag = 1};
  Messages ended;
  mailbox.post(on_another_tag, ended);
  mailbox.advance(ended);
  EXPECT_TRUE(peer.is_throttled);
  EXPECT_EQ(peer.sent, 16 * kMiB);
}

}  // namespace
}  // namespace dist_c10d::testing
