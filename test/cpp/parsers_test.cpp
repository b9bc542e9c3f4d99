// Properties of the parsers: what is written is read back, and no input does worse than an error.
#include <sys/mman.h>
#include <sys/socket.h>

#include <array>
#include <random>

#include "base/text.h"
#include "base/wire.h"
#include "dist_c10d/process_group.h"
#include "dist_c10d/store.h"
#include "membership/link.h"
#include "membership/notice.h"
#include "membership/roster.h"
#include "membership/url.h"
#include "support.h"

namespace dist_c10d::testing {
namespace {

constexpr int kTrials = 2000;

class Parsers : public ::testing::Test {
 protected:
  int below(int limit) { return std::uniform_int_distribution(0, limit - 1)(random_); }

  std::string text_of(std::string_view alphabet, int most) {
    std::string text(1 + below(most), ' ');
    for (char& c : text)
      c = alphabet.empty() ? static_cast<char>(below(256)) : alphabet[below(std::ssize(alphabet))];
    return text;
  }

  std::string damaged(std::string text) {
    for (int edits = 1 + below(3); edits > 0; --edits) {
      text.replace(below(std::ssize(text) + 1), below(3), below(2) == 0 ? "" : text_of("", 2));
    }
    return text;
  }

  Notice any_notice() {
    return {static_cast<Notice::Type>(below(5)),
            int64_t{below(1 << 30)} << below(30),
            {static_cast<ErrorKind>(below(9)), text_of("", 40),
             std::vector<int>(below(4), below(100)), below(1 << 30)}};
  }

 private:
  std::mt19937 random_{20260101};
};

TEST_F(Parsers, TcpUrlsGiveBackTheirParts) {
  for (int trial = 0; trial < kTrials; ++trial) {
    const bool is_ipv6 = below(2) == 0;
    const std::string host =
        is_ipv6 ? "::" + text_of("0123456789abcdef:", 20) : text_of("abc019.-", 20);
    const int port = 1 + below(65535);
    const int rank = below(1000);
    const InitUrl url = InitUrl::parse(c10::str(" TCP://", is_ipv6 ? "[" + host + "]" : host, ":",
                                                port, "?x=1&rank=", rank, "\r\n"));
    ASSERT_EQ(url.scheme, InitUrl::Scheme::Tcp);
    ASSERT_EQ(url.host, host);
    ASSERT_EQ(url.port, port);
    ASSERT_EQ(url.rank, rank);
    ASSERT_FALSE(url.world_size);
  }
}

TEST_F(Parsers, FileUrlsGiveBackTheirPaths) {
  for (int trial = 0; trial < kTrials; ++trial) {
    std::string path = "/" + text_of("", 30);
    std::erase(path, '\0');
    std::string encoded;
    for (const char c : path)
      encoded += c == '/' ? "/" : "%" + hex(static_cast<uint8_t>(c)).substr(14);
    ASSERT_EQ(InitUrl::parse("file://" + encoded).path, path);
  }
  EXPECT_EQ(InitUrl::parse("file:///tmp/100% sûr").path, "/tmp/100% sûr");
}

TEST_F(Parsers, DamagedUrlsAreRefusedOrUsable) {
  const std::array<std::string, 3> urls = {"tcp://[::1]:29500?rank=1&world_size=2",
                                           "file:///tmp/a%20b?rank=0", "env://"};
  int refused = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    try {
      const InitUrl url = InitUrl::parse(damaged(urls.at(below(3))));
      if (url.scheme == InitUrl::Scheme::Tcp) {
        ASSERT_TRUE(!url.host.empty() && url.port >= 1 && url.port <= 65535);
      }
      ASSERT_EQ(url.scheme == InitUrl::Scheme::File, !url.path.empty());
    } catch (const InvalidArgument&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, kTrials / 4);
}

TEST_F(Parsers, NamesThatTheSystemWouldCutShortAreRefused) {
  using namespace std::string_literals;
  for (const std::string& url : {"file:///dev/null\0.store"s, "tcp://localhost\0.other:1"s}) {
    EXPECT_TRUE(throws<InvalidArgument>([&] { InitUrl::parse(url); }, "null character"));
  }
  EXPECT_TRUE(throws<InvalidArgument>([] { FileStore("/dev/null\0.store"s); }, "null character"));
}

TEST_F(Parsers, AStoreFileNeedsNoName) {
  const Descriptor memory(memfd_create("store", 0));
  const std::string path = c10::str("/dev/fd/", memory.get());
  const Duration timeout{10'000};
  FileStore(path, -1, timeout).set("key", "value");
  EXPECT_EQ(FileStore(path, -1, timeout).get("key"), "value");
}

TEST_F(Parsers, HandlesSurvivePickling) {
  for (int trial = 0; trial < kTrials; ++trial) {
    const std::string name = text_of("", 255);
    const int size = below(2) == 0 ? -1 : 1 + below(100);
    const int rank = below(size < 0 ? 100 : size + 1) - 1;
    const ProcessGroup handle =
        below(5) == 0 ? ProcessGroup::inert(name) : ProcessGroup(name, rank, size);
    const ProcessGroup copy = ProcessGroup::from_state(handle.state());
    ASSERT_EQ(handle.state().front(), name);
    ASSERT_EQ(std::tuple(copy.name(), copy.expected_rank(), copy.expected_size(), copy.is_inert()),
              std::tuple(name, handle.expected_rank(), handle.expected_size(), handle.is_inert()));
  }
}

TEST_F(Parsers, NumbersIgnoreTheProgramsLocale) {
  struct Thousands : std::numpunct<char> {
    std::string do_grouping() const override { return "\3"; }
  };
  const std::locale before = std::locale::global({std::locale::classic(), new Thousands});
  const auto state = ProcessGroup("tp", 1, 2, 1234567).with_members({999, 1000}).state();
  std::locale::global(before);
  EXPECT_EQ(join(state, " "), "tp v3 rank=1 size=2 shard_set=1234567 members=999,1000");
}

TEST_F(Parsers, TheOutermostErrorIsFoundInText) {
  const auto found =
      find_error_in("forward: [dist_c10d:Aborted] left: [dist_c10d:Timeout] late\nat x");
  EXPECT_EQ(found ? message_of(*found) : "", "[dist_c10d:Aborted] left: [dist_c10d:Timeout] late");
}

TEST_F(Parsers, DamagedStateIsRefusedOrConsistent) {
  int refused = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::vector<std::string> state = ProcessGroup("tp", 12, 34).state();
    std::string& item = state[below(std::ssize(state))];
    item = damaged(item);
    try {
      const ProcessGroup handle = ProcessGroup::from_state(state);
      ASSERT_LT(handle.expected_rank(), handle.expected_size());
    } catch (const InvalidArgument&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, kTrials / 4);
}

TEST_F(Parsers, NoticesSurviveTheWire) {
  for (int trial = 0; trial < kTrials; ++trial) {
    const Notice sent = any_notice();
    const Notice got = Notice::parse(encode(sent));
    ASSERT_EQ(std::tie(got.type, got.reached, got.cause.kind, got.cause.detail, got.cause.culprits,
                       got.cause.after_collective),
              std::tie(sent.type, sent.reached, sent.cause.kind, sent.cause.detail,
                       sent.cause.culprits, sent.cause.after_collective));
  }
}

TEST_F(Parsers, OnlyWhatAWriterCouldHaveWrittenIsRead) {
  const Roster roster{1, {make_entry(0, {0, 1}, "shm"), make_entry(1, {0, 1}, "shm")}};
  int refused = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const bool is_notice = below(2) == 0;
    const std::string bytes = damaged(is_notice ? encode(any_notice()) : encode(roster));
    try {
      ASSERT_EQ(is_notice ? encode(Notice::parse(bytes)) : encode(decode<Roster>(bytes)), bytes);
    } catch (const StoreError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, kTrials / 4);
}

TEST_F(Parsers, FramesArriveWholeHoweverTheyAreCut) {
  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
  const Descriptor sender(ends[0]);
  Link link{Descriptor(ends[1])};
  std::vector<std::string> sent(200);
  std::string stream;
  for (std::string& frame : sent) stream += encode(frame = text_of("", 60));
  stream += encode(uint64_t{1} << 40);

  std::vector<std::string> received;
  for (size_t at = 0; at < stream.size();) {
    at += write(sender.get(), &stream[at], std::min<size_t>(1 + below(50), stream.size() - at));
    while (const auto frame = link.try_receive()) received.push_back(*frame);
  }
  EXPECT_EQ(received, sent);
  EXPECT_EQ(link.state(), Link::State::Closed) << "an absurd length ends the link";
}

}  // namespace
}  // namespace dist_c10d::testing
