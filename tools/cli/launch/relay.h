#pragma once

#include <set>
#include <string>
#include <vector>

#include "cli/launch/source.h"

namespace dist_c10d::cli {

/// Copies pipes to one destination, where each line holds the text of one pipe, behind its label.
///
/// A line that stays unfinished, such as a prompt or a progress bar, is shown too. The other pipes
/// wait a while for its end, and then interrupt it. The rest of it goes on a new line.
class Relay {
 public:
  explicit Relay(int destination) : destination_(destination) {}

  /// Returns the end to write to.
  Descriptor add_pipe(std::string label);
  /// Runs until `job_end` hangs up, and all that the pipes hold by then has been written.
  void run(const Descriptor& job_end);

 private:
  using Clock = std::chrono::steady_clock;
  using Time = Source::Time;

  /// The destination's last line, if it is unfinished.
  struct OpenLine {
    Source* owner = nullptr;
    size_t bytes = 0;
    bool is_redrawn = false;
    bool is_at_margin = false;
  };

  /// Stands still during writes, so that a slow reader gets no line interrupted.
  Time now() const { return Clock::now() - time_writing_; }
  Time due_time(const Source& source) const;
  int poll_timeout() const;

  void pass_on_what_is_due();
  void pass_on(Source& source);
  std::string add_labels(Source& source, std::string_view text);
  void write(std::string_view text);

  int destination_;
  std::vector<Source> sources_;
  OpenLine open_;
  std::set<const Source*> interrupted_;
  Clock::duration time_writing_{};
};

}  // namespace dist_c10d::cli
