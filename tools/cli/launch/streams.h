#pragma once

#include <future>

#include "cli/launch/relay.h"

namespace dist_c10d::cli {

/// The launcher's standard output and error. Each is written by a thread of its own, so that a
/// reader that stops holds up neither the other stream nor the launcher's end.
class Streams {
 public:
  Streams();

  /// These return the end to write to.
  Descriptor pipe_to_output(std::string label) {
    return relays_.front().add_pipe(std::move(label));
  }
  Descriptor pipe_to_error(std::string label) { return relays_.back().add_pipe(std::move(label)); }
  /// For a forked child, whose copies would keep the pipes open.
  void close() { relays_.clear(); }

  /// From now on, a failure to write ends the process.
  void start();
  /// Returns whether all that the pipes hold was written within `limit`. It may be called again.
  bool finish_within(std::chrono::milliseconds limit);

 private:
  /// One if both streams lead to the same place, as at a terminal, where they share their lines.
  std::vector<Relay> relays_;
  std::vector<Descriptor> job_ends_;
  std::vector<std::future<void>> finished_;
};

}  // namespace dist_c10d::cli
