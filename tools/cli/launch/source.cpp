#include "cli/launch/source.h"

#include <sys/ioctl.h>

#include <array>

namespace dist_c10d::cli {
namespace {

constexpr size_t kMostHeld = size_t{1} << 20;
/// Unless it is flushed, stdio writes to a pipe in blocks of this size, wherever the lines end.
constexpr size_t kStdioBlock = 4096;
constexpr const char* kReading = "cannot read the ranks' output";

}  // namespace

bool Source::has_text_to_show() const {
  return has_lines() || (!text_.empty() && !is_cut_by_buffer_);
}

bool Source::is_full() const { return text_.size() >= kMostHeld; }

void Source::read(Time now) {
  if (read_some(now) == 0) end(now);
}

void Source::drain(Time now) {
  if (!pipe_) return;
  int held = 0;
  checked(::ioctl(pipe_.get(), FIONREAD, &held), kReading);
  while (held > 0) held -= static_cast<int>(read_some(now));
  end(now);
}

std::string Source::take(Time now) {
  std::string rest = has_lines() ? text_.substr(line_bytes_) : "";
  text_.resize(text_.size() - rest.size());
  line_bytes_ = 0;
  waiting_since_ = now;
  return std::exchange(text_, std::move(rest));
}

size_t Source::read_some(Time now) {
  std::array<char, 65536> buffer;
  const size_t count = checked(::read(pipe_.get(), buffer.data(), buffer.size()), kReading);
  if (count > 0) append({buffer.data(), count}, now);
  return count;
}

void Source::append(std::string_view text, Time now) {
  if (!has_text_to_show()) waiting_since_ = now;
  const size_t last_newline = text.rfind('\n');
  const bool has_newline = last_newline != std::string_view::npos;
  if (has_newline) line_bytes_ = text_.size() + last_newline + 1;
  is_mid_line_ = !text.ends_with('\n');
  is_cut_by_buffer_ = has_newline && text.size() % kStdioBlock == 0;
  text_ += text;
}

void Source::end(Time now) {
  pipe_.close();
  if (is_mid_line_) append("\n", now);
}

}  // namespace dist_c10d::cli
