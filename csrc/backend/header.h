// How members find out that they are not making the same call, before any of them writes.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "base/hash.h"
#include "base/member.h"
#include "transport/transport.h"

namespace dist_c10d {

/// The one bit of a signature in which members may differ.
inline constexpr uint64_t kNeedsGradient = uint64_t{1} << 24;

inline Header make_header(const Collective& call, int rank) {
  Header header;
  header.signature = static_cast<uint64_t>(call.primitive) | static_cast<uint64_t>(call.op) << 8 |
                     static_cast<uint64_t>(call.dtype) << 16 |
                     (call.needs_gradient ? kNeedsGradient : 0) |
                     static_cast<uint64_t>(call.root) << 32;
  const uint64_t shapes = digest(call.shapes) + digest(call.label) + call.shard_set;
  const auto transfer = [&](uint64_t from, uint64_t to, uint64_t size) {
    return mix(shapes + (from << 16 | to) * 0x9e3779b97f4a7c15, size);
  };
  for (int peer = 0; peer < std::ssize(call.sends); ++peer) {
    header.longest = std::max(header.longest, call.sends[peer].size());
    if (peer == rank) continue;
    header.balance += transfer(rank, peer, call.sends[peer].size()) -
                      transfer(peer, rank, call.receives[peer].size());
  }
  return header;
}

/// Every member sees the same headers, so all reach the same verdict.
inline bool all_agree(std::span<const Header> headers) {
  uint64_t balance = 0;
  for (const Header& header : headers) {
    if (((header.signature ^ headers.front().signature) & ~kNeedsGradient) != 0) return false;
    balance += header.balance;
  }
  return balance == 0;
}

/// On a mismatch, members exchange descriptions of exactly this size, padded with zeros.
inline constexpr size_t kDescriptionBytes = 512;
std::string describe(const Collective& call, const Members& members);

/// Says who passed what, as `WrongShard` if their shard sets differ. `descriptions` holds one from
/// each member.
[[noreturn]] void throw_mismatch(std::string_view descriptions, const Members& members);

}  // namespace dist_c10d
