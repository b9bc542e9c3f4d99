// For the benchmarks that set one way of doing a thing beside another, in one process.
#pragma once

#include <dist_c10d/collectives.h>
#include <dist_c10d/setup.h>

#include <algorithm>
#include <functional>
#include <iostream>
#include <map>

namespace dist_c10d::bench {

/// Runs each batch `turns` times, in turn. Rank 0 prints, as JSON, the median microseconds of each
/// over `calls_per_batch`.
inline void time_in_turns(const std::map<std::string, std::function<void()>>& batches, int turns,
                          int calls_per_batch) {
  std::map<std::string, std::vector<std::chrono::duration<double, std::micro>>> times;
  for (int turn = 0; turn < turns; ++turn) {
    for (const auto& [name, batch] : batches) {
      barrier();
      const auto start = std::chrono::steady_clock::now();
      batch();
      times[name].emplace_back(std::chrono::steady_clock::now() - start);
    }
  }
  std::string report;
  for (auto& [name, each] : times) {
    std::ranges::sort(each);
    report += c10::str(report.empty() ? "{\"" : ", \"", name,
                       "\": ", each[turns / 2].count() / calls_per_batch);
  }
  if (get_rank() == 0) std::cout << report << "}\n";
}

}  // namespace dist_c10d::bench
