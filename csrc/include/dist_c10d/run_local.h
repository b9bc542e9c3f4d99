// A whole job inside one process, one thread per rank, for tests and debuggers.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "dist_c10d/export.h"

namespace dist_c10d {

/// What `run_local` is made of, for callers that bring their own threads.
class DIST_C10D_API LocalJob {
 public:
  explicit LocalJob(int64_t world_size, const std::string& backend = "auto");

  /// Initialises `rank`'s frontend, runs `body` with it, and destroys its groups. The thread's
  /// `torch::jit::fork` tasks and backward passes share the frontend. An exception is kept for
  /// `rethrow_first_error`, and aborts the other ranks.
  void run_rank(int rank, const std::function<void()>& body) const;
  /// Runs every rank on a new thread, then calls `rethrow_first_error`.
  void run(const std::function<void(int)>& body) const;
  /// Fails every group of every rank, present and future.
  void abort(const std::string& reason) const;
  void rethrow_first_error() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Runs `fn(rank)` for each rank, and returns the results, if any, in rank order.
template <class Fn>
auto run_local(Fn fn, int64_t world_size, const std::string& backend = "auto") {
  using Result = std::invoke_result_t<Fn&, int>;
  const LocalJob job(world_size, backend);
  if constexpr (std::is_void_v<Result>) {
    job.run(std::ref(fn));
  } else {
    std::vector<std::optional<Result>> slots(world_size);
    job.run([&](int rank) { slots[rank] = fn(rank); });
    std::vector<Result> results;
    results.reserve(slots.size());
    for (auto& slot : slots) results.push_back(*std::move(slot));
    return results;
  }
}

}  // namespace dist_c10d
