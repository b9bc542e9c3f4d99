#pragma once

#include <ATen/core/functional.h>

#include <numeric>

#include "base/text.h"

namespace dist_c10d {

/// A member of a group, as errors name it.
struct Member {
  int global_rank = -1;
  int pid = 0;  ///< 0 if unknown, as on backends from others.
  std::string host;

  std::string name() const {
    const std::string rank = "rank " + std::to_string(global_rank);
    return pid == 0 ? rank : rank + " (pid " + std::to_string(pid) + " on " + printable(host) + ")";
  }

  static void fields(auto& self, auto& visit) { visit(self.global_rank, self.pid, self.host); }
};

/// By group rank.
using Members = std::vector<Member>;

inline std::vector<int> global_ranks_of(const Members& members) {
  return c10::fmap(members, [](const Member& member) { return member.global_rank; });
}

/// 0, 1, ..., size - 1.
inline std::vector<int> all_ranks(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace dist_c10d
