#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "dist_c10d/export.h"

namespace dist_c10d {

using Duration = std::chrono::milliseconds;

/// As a timeout: that of the group or store, which is ten minutes unless it was given one.
inline constexpr Duration kDefaultTimeout{0};
/// As a timeout: no limit.
inline constexpr Duration kForever{-1};

enum class ReduceOp : uint8_t { Sum, Avg, Product, Min, Max, BitAnd, BitOr, BitXor };

/// "sum", "avg", "product", "min", "max", "band", "bor" or "bxor".
DIST_C10D_API std::string_view to_string(ReduceOp op);
/// The inverse of `to_string`, in any letter case.
DIST_C10D_API ReduceOp parse_reduce_op(std::string_view name);

/// Names a member of a group. A plain integer is a global rank; see `group_rank`.
struct Rank {
  Rank(int64_t global_rank) : value(global_rank) {}

  int64_t value;
  bool is_global = true;
};

/// A member by its position in the group: `broadcast(x, group_rank(0), {.group = tp})`.
inline Rank group_rank(int64_t position) {
  Rank rank(position);
  rank.is_global = false;
  return rank;
}

/// Totals for one incarnation of a group, as this member saw them.
struct GroupStats {
  int64_t id = 0;  ///< The same on every member; a rebuilt group has a new one.
  std::chrono::system_clock::time_point created;
  int64_t calls = 0;
  int64_t failed_calls = 0;
  int64_t bytes = 0;
  std::chrono::nanoseconds waiting{};  ///< For late peers.
  std::chrono::nanoseconds moving{};   ///< The rest of the time inside calls.
};

/// The path with the home folder in place of a leading `~`, which a shell leaves alone in quotes.
DIST_C10D_API std::string expand_home(const std::string& path);

/// The library's version, and that of the libtorch it was built with.
DIST_C10D_API std::string_view version();
DIST_C10D_API std::string_view torch_version();

}  // namespace dist_c10d
