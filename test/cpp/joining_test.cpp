// What is proved when members join, at moments that a test of processes cannot choose.
#include <poll.h>

#include <future>

#include "base/text.h"
#include "membership/bootstrap.h"
#include "store/connection.h"
#include "support.h"

namespace dist_c10d::testing {
namespace {

constexpr Duration kTimeToJoin{20'000};

TEST(Key, SignsByHmacSha256) {
  // From Python: hmac.digest(b"key", struct.pack("<q4sq", 4, b"test", 7), "sha256")
  std::string digits;
  for (const char byte : Key("key").sign("test", 7))
    digits += hex(static_cast<uint8_t>(byte)).substr(14);
  EXPECT_EQ(digits, "2f59ef94e10ebce3e9afcb3480f60330f8c65f68d8bb284228dda621e1e4bb90");
}

TEST(SignedStore, BelievesOnlyWhatItsKeySignedForThatName) {
  const HashStore open;
  const SignedStore ours(open, Key("ours"));
  ours.set("a", "1");
  open.set("moved", open.get("a"));
  PrefixStore("elsewhere", open).set("a", open.get("a"));
  SignedStore(open, Key("theirs")).set("forged", "1");
  open.set("short", "1");
  EXPECT_EQ(ours.peek("a"), "1");
  EXPECT_FALSE(ours.within("elsewhere").peek("a"));
  for (const char* name : {"moved", "forged", "short", "absent"}) {
    EXPECT_FALSE(ours.peek(name)) << name;
    EXPECT_FALSE(ours.compare_set(name, "1", "2")) << name;
    EXPECT_EQ(ours.compare_set(name, "", "3"), "3") << name;
    EXPECT_EQ(ours.compare_set(name, "", "4"), "3") << name;
    EXPECT_EQ(ours.compare_set(name, "3", "5"), "5") << name;
  }
}

TEST(ConcealedStore, ShowsNothingOfAValueAndOtherwiseActsAsAStore) {
  const HashStore open;
  const Store ours = concealed({open, Key("ours")}, kTimeToJoin);
  const std::string id(128, 'x');
  ours.set("id", id);
  EXPECT_EQ(open.get("id").find("xxxx"), std::string::npos);
  EXPECT_FALSE(concealed({open, Key("theirs")}, kTimeToJoin).check({"id"}));
  EXPECT_EQ(ours.get("id"), id);
  EXPECT_EQ(ours.compare_set("id", "other", "next"), id);
  EXPECT_EQ(ours.compare_set("id", id, "next"), "next");
  EXPECT_EQ(ours.add("count", 2) + ours.add("count", 3), 7);
  EXPECT_TRUE(ours.delete_key("id"));
}

/// Holds the first member's entry back until rank 0 has looked for lost ones.
class SlowToFile final : public StoreBackend {
 public:
  void set(const std::string& key, const std::string& value) override {
    if (!key.ends_with("/1") || filings > 1) return store_.set(key, value);
    held_ = {key, value};
  }
  int64_t add(const std::string& key, int64_t amount) override {
    filings += amount;
    if (held_) store_.set(held_->first, held_->second);
    return store_.add(key, amount);
  }
  std::string compare_set(const std::string& key, const std::string& expected,
                          const std::string& desired) override {
    return store_.compare_set(key, expected, desired);
  }
  bool check(const std::vector<std::string>& keys) override { return store_.check(keys); }
  bool delete_key(const std::string& key) override { return store_.delete_key(key); }
  int64_t num_keys() override { return store_.num_keys(); }

  bool has_held_one() const { return held_.has_value(); }
  int64_t filings = 0;

 private:
  HashStore store_;
  std::optional<std::pair<std::string, std::string>> held_;
};

// A second invitation would lose the entries of members that have died, and so hide their deaths.
TEST(Rendezvous, AnEntryThatIsOnItsWayIsNotTakenForLost) {
  const auto backend = std::make_shared<SlowToFile>();
  const Store store(std::make_shared<StoreConnection>(backend, "a slow store"));
  const Credentials credentials = Credentials::of_job(Key::random());
  const auto come = [&](int rank) {
    Bootstrap(store, credentials, rank, all_ranks(2), "shm", 0, Deadline(kTimeToJoin));
  };
  auto first = std::async(std::launch::async, come, 0);
  come(1);
  first.get();
  EXPECT_TRUE(backend->has_held_one());
  EXPECT_EQ(backend->filings, 1);
}

/// Two members that have agreed on a roster, and have yet to link.
class Linking : public ::testing::Test {
 protected:
  using Pair = std::array<std::unique_ptr<Bootstrap>, 2>;

  Pair meet() const {
    const auto come = [&](int rank) {
      return std::make_unique<Bootstrap>(store_, credentials_, rank, all_ranks(2), "shm", 0,
                                         Deadline(kTimeToJoin));
    };
    auto first = std::async(std::launch::async, come, 0);
    auto second = come(1);
    return {first.get(), std::move(second)};
  }
  static auto establish(Bootstrap& member) {
    return std::async(std::launch::async,
                      [&] { return member.establish([] {}, Deadline(kTimeToJoin)); });
  }
  static Address address_of_first(const Roster& roster) {
    return Address::local("dist_c10d." + hex(roster.entries[0].nonce));
  }
  static Descriptor say(const Address& address, const std::string& bytes) {
    Descriptor socket = connect_to(address, Deadline(kTimeToJoin));
    EXPECT_EQ(::send(socket.get(), bytes.data(), bytes.size(), 0), std::ssize(bytes));
    return socket;
  }
  static std::string hear(const Descriptor& socket) {
    std::string bytes(100, '\0');
    EXPECT_TRUE(wait_for(socket, POLLIN, Deadline(kTimeToJoin)));
    bytes.resize(std::max<ssize_t>(::recv(socket.get(), bytes.data(), bytes.size(), 0), 0));
    return bytes;
  }

 private:
  HashStore store_;
  Credentials credentials_ = Credentials::of_job(Key::random());
};

TEST_F(Linking, AReplayedGreetingGetsNoAnswerAndSilentCallersKeepNobodyOut) {
  const std::string recorded = meet()[1]->roster().greeting(1, 0);
  const Pair members = meet();
  const Roster& roster = members[0]->roster();
  const Address address = address_of_first(roster);
  Roster with_wrong_key = roster;
  with_wrong_key.secret = Key("guess");
  const std::string reflected = encode(1) + roster.greeting(0, 1).substr(encode(0).size());

  auto first = establish(*members[0]);
  for (const std::string& greeting : {recorded, reflected, with_wrong_key.greeting(1, 0)})
    EXPECT_EQ(hear(say(address, encode(greeting))), "");
  std::vector<Descriptor> silent(200);
  for (Descriptor& caller : silent) caller = say(address, "");
  auto second = establish(*members[1]);
  const auto overlay = first.get();
  EXPECT_EQ(second.get()->state(0), Link::State::Open);
}

TEST_F(Linking, WhoeverTakesADeadMembersAddressIsNotTakenForIt) {
  Pair members = meet();
  const Address address = address_of_first(members[0]->roster());
  members[0].reset();
  const Descriptor listener = listen_on(address);
  auto second = establish(*members[1]);
  ASSERT_TRUE(wait_for(listener, POLLIN, Deadline(kTimeToJoin)));
  const Descriptor caller = accept_from(listener);
  const std::string echo =
      encode(encode(0) + decode<std::string>(hear(caller)).substr(encode(1).size()));
  ::send(caller.get(), echo.data(), echo.size(), 0);
  EXPECT_TRUE(throws<PeerLost>([&] { second.get(); }, "rank 0"));
  EXPECT_EQ(hear(caller), "");
}

TEST_F(Linking, AMemberThatIsCrowdedOutCallsAgain) {
  Pair members = meet();
  const Roster roster = members[0]->roster();
  members[0].reset();
  Descriptor listener = listen_on(address_of_first(roster));
  auto second = establish(*members[1]);
  for (int call = 0; call < 2; ++call) {
    ASSERT_TRUE(wait_for(listener, POLLIN, Deadline(kTimeToJoin)));
    EXPECT_EQ(roster.sender_of(decode<std::string>(hear(accept_from(listener))), 0), 1);
  }
  listener.close();
  EXPECT_TRUE(throws<PeerLost>([&] { second.get(); }, "rank 0"));
}

}  // namespace
}  // namespace dist_c10d::testing
