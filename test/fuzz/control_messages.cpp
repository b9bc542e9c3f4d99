// What members tell each other: a reader accepts only what a writer could have written, and a link
// finds the same frames however the stream is cut.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <functional>

#include "base/wire.h"
#include "fuzzer.h"
#include "membership/link.h"
#include "membership/notice.h"
#include "membership/roster.h"

namespace dist_c10d::fuzz {
namespace {

void check_record(std::string_view bytes, auto parse) {
  try {
    require(encode(parse(bytes)) == bytes, "a record is written as it was read");
  } catch (const StoreError&) {
    return;
  }
}

Notice parse_and_name_cause(std::string_view bytes) {
  Notice notice = Notice::parse(bytes);
  require(!to_string(notice.cause.kind).empty(), "a cause is of a known kind");
  return notice;
}

/// Mutation alone does not find a roster with entries, so this flips bits of one.
std::string damaged_roster(std::string_view flips) {
  const RosterEntry entry{.backend = "shm", .member = {.host = "node"}, .cores = {0, 1}};
  std::string bytes = encode(Roster{.entries = {entry, entry}});
  bytes.resize(std::max(bytes.size(), flips.size()));
  std::transform(flips.begin(), flips.end(), bytes.begin(), bytes.begin(), std::bit_xor<char>());
  return bytes;
}

void check_framing(std::string_view stream, size_t piece_bytes) {
  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0, "sockets open");
  const Descriptor sender(ends[0]);
  Link link{Descriptor(ends[1])};

  std::string received;
  for (size_t at = 0; at < stream.size() && link.state() == Link::State::Open; at += piece_bytes) {
    const std::string_view piece = stream.substr(at, piece_bytes);
    require(write(sender.get(), piece.data(), piece.size()) == std::ssize(piece), "it is read");
    while (const auto frame = link.try_receive()) received += encode(*frame);
  }
  require(stream.starts_with(received), "frames are what was sent");

  const std::string_view rest = stream.substr(received.size());
  constexpr size_t kLengthBytes = sizeof(uint64_t);
  require(rest.size() < kLengthBytes ||
              decode<uint64_t>(rest.substr(0, kLengthBytes)) > rest.size() - kLengthBytes,
          "no whole frame is held back");
  shutdown(sender.get(), SHUT_WR);  // Unlike closing, it takes effect whoever else holds it.
  require(!link.try_receive() && link.state() == Link::State::Closed, "a hang-up is noticed");
}

}  // namespace

void check(std::string_view input) {
  switch (take_byte(input) % 6) {
    case 0: return check_record(input, parse_and_name_cause);
    case 1: return check_record(input, decode<RosterEntry>);
    case 2: return check_record(input, decode<Roster>);
    case 3: return check_record(damaged_roster(input), decode<Roster>);
    case 4: return check_record(input, decode<Packet>);
    default:
      const size_t piece_bytes = take_byte(input) + 1;
      return check_framing(input, piece_bytes);
  }
}

}  // namespace dist_c10d::fuzz
