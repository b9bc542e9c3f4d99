// What a library supplies in order to be measured. The rest of the method is shared, and knows
// neither libtorch nor MPI.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "bench/case.h"

namespace dist_c10d::bench {

/// A functional call makes a new tensor for its output.
enum class Form : uint8_t { OutOfPlace, InPlace, Functional };

/// Makes this many calls, and returns once they have ended. With `touches`, it writes each call's
/// input before it, and reads its output after it, as a program would.
using Calls = std::function<void(int64_t count, bool touches)>;

/// A case with its buffers in place.
struct Trial {
  /// Spoils the output, then writes the input.
  std::function<void(const std::vector<float>&)> load;
  Calls run;
  /// Copies the output, for which the vector has been sized. Empty if there is nothing to check.
  std::function<void(std::vector<float>&)> read;
};

/// Where a call's input and output are. A call may move its output.
struct Buffers {
  void write_input() const;
  void read_output() const;

  std::span<std::byte> input;
  std::span<const std::byte> output;
};

/// The timed loop. `call` gets a root that moves on each time: with a fixed one, a broadcast's
/// sender would run ahead, and the time would be a queue's throughput instead of a latency.
template <class Call>
Calls repeat(const Case& job, const std::shared_ptr<Buffers>& buffers, const Call& call) {
  return [job, buffers, call](int64_t count, bool touches) {
    const bool has_root = job.collective == Collective::Broadcast;
    for (int root = 0; count > 0; --count, root = root + 1 == job.ranks ? 0 : root + 1) {
      if (touches && (!has_root || root == job.rank)) buffers->write_input();
      call(root);
      if (touches) buffers->read_output();
    }
  };
}

/// The timed loop of ping-pong, from blocking calls that take the partner's rank.
template <class Send, class Receive>
Calls ping_pong(const Case& job, const std::shared_ptr<Buffers>& buffers, const Send& send,
                const Receive& receive) {
  return [job, buffers, send, receive](int64_t count, bool touches) {
    const auto serve = [&] {
      if (touches) buffers->write_input();
      send(job.partner());
    };
    for (; count > 0 && job.has_partner(); --count) {
      if (job.serves()) serve();
      receive(job.partner());
      if (touches) buffers->read_output();
      if (!job.serves()) serve();
    }
  };
}

struct Contender {
  std::string backend;
  std::string device;
  std::string dtype;
  int64_t element_size = 0;
  int rank = 0;
  int ranks = 0;
  /// Gives nothing if the library has no such form of the call.
  std::function<std::optional<Trial>(const Case&, Form)> prepare;
  /// The largest of the ranks' values. No rank returns before all have called it.
  std::function<double(double)> largest;
};

}  // namespace dist_c10d::bench
