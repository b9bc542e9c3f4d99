#pragma once

#include <chrono>
#include <string>

#include "cli/launch/descriptor.h"

namespace dist_c10d::cli {

/// A pipe that a process writes to, and the text from it that has yet to be passed on. The text
/// always ends with a newline once the pipe has ended.
class Source {
 public:
  using Time = std::chrono::steady_clock::time_point;

  Source(Descriptor pipe, std::string label) : pipe_(std::move(pipe)), label_(std::move(label)) {}

  const std::string& label() const { return label_; }
  /// -1 once it has ended, and while it is full, which makes the writer wait.
  int descriptor_to_poll() const { return is_full() ? -1 : pipe_.get(); }
  /// Blocks unless the pipe is readable.
  void read(Time now);
  /// Reads what the pipe holds now, and ends.
  void drain(Time now);

  /// The start of a line that the writer's buffer cut short does not count.
  bool has_text_to_show() const;
  bool is_full() const;
  bool has_lines() const { return line_bytes_ > 0; }
  Time waiting_since() const { return waiting_since_; }

  /// The whole lines or, if there is none, the unfinished one.
  std::string take(Time now);

 private:
  size_t read_some(Time now);
  void append(std::string_view text, Time now);
  void end(Time now);

  Descriptor pipe_;
  std::string label_;
  std::string text_;
  size_t line_bytes_ = 0;
  bool is_mid_line_ = false;
  bool is_cut_by_buffer_ = false;
  Time waiting_since_;
};

}  // namespace dist_c10d::cli
