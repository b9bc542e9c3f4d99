// What a stranger can put before a process that is joining: an invitation in the store, and a
// greeting on a new connection. Only the genuine bytes are accepted, and no others do harm.
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <functional>

#include "fuzzer.h"
#include "membership/invitation.h"
#include "membership/roster.h"

namespace dist_c10d::fuzz {
namespace {

/// Mutation alone gets past no length or signature, so most inputs flip bits of the real thing.
std::string flip(std::string bytes, std::string_view flips) {
  bytes.resize(std::max(bytes.size(), flips.size()));
  std::transform(flips.begin(), flips.end(), bytes.begin(), bytes.begin(), std::bit_xor<char>());
  return bytes;
}

const Credentials kOwn{.key = Key("key"), .source = KeySource::File, .job_name = "job"};

std::string genuine_invitation() {
  const Sender sender{{0, 812, "node"}, 1, 1000, KeySource::File, kOwn.job_name};
  Invitation invitation{.release = "1.2.3", .id = 77, .beat = 1, .sender = encode(sender)};
  invitation.sign(secret_of_meeting(kOwn, invitation.id));
  return encode(invitation);
}

void check_invitation(const std::string& bytes) {
  const Verdict verdict = InvitationJudge(kOwn).judge(bytes);
  require((verdict.kind == Verdict::Kind::Ours) == (bytes == genuine_invitation()),
          "only the genuine invitation is believed");
  const auto is_control = [](unsigned char c) { return c < ' ' || c == 0x7f; };
  require(std::ranges::none_of(verdict.explanation, is_control), "a stranger's text stays text");
}

const Roster kRoster{.entries = {{.nonce = 10}, {.nonce = 11}, {.nonce = 12}},
                     .secret = Key("secret")};

void check_greeting(const std::string& stream, size_t piece_bytes) {
  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0, "sockets open");
  const Descriptor caller(ends[0]);
  Link link{Descriptor(ends[1])};
  std::optional<std::string> greeting;
  const auto is_over = [&] { return greeting || link.state() != Link::State::Open; };
  for (size_t at = 0; at < stream.size() && !is_over(); at += piece_bytes) {
    const std::string piece = stream.substr(at, piece_bytes);
    require(write(caller.get(), piece.data(), piece.size()) == std::ssize(piece), "it is read");
    greeting = link.try_receive(Roster::kGreetingBytes);
  }
  const std::string genuine = encode(kRoster.greeting(2, 0));
  require(is_over() || stream.size() < genuine.size(), "no more than a greeting is waited for");
  require(kRoster.sender_of(greeting.value_or(""), 0) ==
              (stream.starts_with(genuine) ? std::optional(2) : std::nullopt),
          "only the genuine greeting names a member");
}

}  // namespace

void check(std::string_view input) {
  const uint8_t choice = take_byte(input);
  const bool is_raw = choice % 4 < 1;
  if (choice < 128) return check_invitation(flip(is_raw ? "" : genuine_invitation(), input));
  const size_t piece_bytes = take_byte(input) + 1;
  check_greeting(flip(is_raw ? "" : encode(kRoster.greeting(2, 0)), input), piece_bytes);
}

}  // namespace dist_c10d::fuzz
