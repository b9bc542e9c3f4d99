#include "membership/handshake.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>

namespace dist_c10d {
namespace {

// A greeting is the sender's rank, and a signature.
constexpr size_t kRankBytes = sizeof(uint64_t);
constexpr size_t kGreetingBytes = kRankBytes + Key::kBytes;

}  // namespace

std::string make_greeting(const Roster& roster, int from, int to) {
  return encode(from) + roster.secret.sign("greeting", from, roster.entries[from].nonce, to,
                                           roster.entries[to].nonce);
}

std::optional<int> verify_greeting(const Roster& roster, std::string_view greeting, int to) {
  if (greeting.size() != kGreetingBytes) return std::nullopt;
  const auto from = decode<uint64_t>(greeting.substr(0, kRankBytes));
  if (from >= roster.entries.size() ||
      !roster.secret.has_signed(greeting.substr(kRankBytes), "greeting", from,
                                roster.entries[from].nonce, to, roster.entries[to].nonce)) {
    return std::nullopt;
  }
  return static_cast<int>(from);
}

void Handshake::greet(int peer) const {
  // A new connection has room for it. If it has broken, `listen` finds out.
  const std::string greeting = make_greeting(*roster_, rank_, peer);
  send(socket_.get(), greeting.data(), greeting.size(), MSG_NOSIGNAL);
}

bool Handshake::listen() {
  std::array<char, kGreetingBytes> buffer;
  const ssize_t count = recv(socket_.get(), buffer.data(), kGreetingBytes - heard_.size(), 0);
  if (count < 0) return errno != EAGAIN && errno != EINTR;
  heard_.append(buffer.data(), count);
  return count == 0 || heard_.size() == kGreetingBytes;
}

}  // namespace dist_c10d
