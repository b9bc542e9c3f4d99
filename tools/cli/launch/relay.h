#pragma once

#include <string>
#include <vector>

#include "cli/launch/descriptor.h"

namespace dist_c10d::cli {

/// Copies a pipe to another descriptor in whole lines, each behind a label.
class Relay {
 public:
  Relay(Descriptor source, int destination, std::string label);

  int source() const { return source_.get(); }
  bool has_ended() const { return !source_; }
  /// Passes on the lines that one read completes. Blocks unless the source is readable.
  void advance();
  /// Passes on what the pipe holds now, an unfinished line too, and ends.
  void drain();

 private:
  size_t read_some();
  void write_lines(bool unfinished_too);

  Descriptor source_;
  int destination_;
  std::string label_;
  std::string unwritten_;
};

/// Runs the relays until the last in the list has ended, then drains the others.
void run_relays(std::vector<Relay>& relays);

}  // namespace dist_c10d::cli
