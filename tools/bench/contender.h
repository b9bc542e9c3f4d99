// What a library supplies in order to be measured. The rest of the method is shared, and knows
// neither libtorch nor MPI.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "bench/case.h"

namespace dist_c10d::bench {

enum class Placement : uint8_t { OutOfPlace, InPlace };

/// A case with its buffers in place.
struct Trial {
  /// Spoils the output, then writes the input.
  std::function<void(const std::vector<float>&)> load;
  /// Makes this many calls, and returns once they have ended. See `repeat`.
  std::function<void(int64_t)> run;
  /// Copies the output, for which the vector has been sized.
  std::function<void(std::vector<float>&)> read;
};

/// The timed loop. `call` gets a root that moves on each time: with a fixed one, a broadcast's
/// sender would run ahead, and the time would be a queue's throughput instead of a latency.
template <class Call>
std::function<void(int64_t)> repeat(int ranks, const Call& call) {
  return [ranks, call](int64_t calls) {
    for (int root = 0; calls > 0; --calls, root = root + 1 == ranks ? 0 : root + 1) call(root);
  };
}

/// The timed loop of ping-pong, from blocking calls that take the partner's rank.
template <class Send, class Receive>
std::function<void(int64_t)> ping_pong(const Case& job, const Send& send, const Receive& receive) {
  if (!job.has_partner()) return [](int64_t) {};
  return repeat(job.ranks, [send, receive, partner = job.partner(), serves = job.serves()](int) {
    if (serves) send(partner);
    receive(partner);
    if (!serves) send(partner);
  });
}

struct Contender {
  std::string backend;
  std::string device;
  std::string dtype;
  int64_t element_size = 0;
  int rank = 0;
  int ranks = 0;
  /// Gives nothing if the library has no such form of the call.
  std::function<std::optional<Trial>(const Case&, Placement)> prepare;
  /// The largest of the ranks' values. No rank returns before all have called it.
  std::function<double(double)> largest;
};

}  // namespace dist_c10d::bench
