#include "cli/launch/relay.h"

#include <poll.h>

#include <algorithm>
#include <string_view>

namespace dist_c10d::cli {
namespace {

using std::chrono::milliseconds;

/// Most unfinished lines are only being written in pieces.
constexpr milliseconds kShowUnfinishedAfter{50};
constexpr milliseconds kInterruptAfter{1000};
/// Nobody waits for the end of a longer one.
constexpr size_t kLongestLine = size_t{16} << 20;

constexpr Source::Time kNever = Source::Time::max();

bool returns_to_margin(char c) { return c == '\n' || c == '\r'; }

}  // namespace

Descriptor Relay::add_pipe(std::string label) {
  Pipe pipe;
  sources_.emplace_back(std::move(pipe.reader), std::move(label));
  return std::move(pipe.writer);
}

void Relay::run(const Descriptor& job_end) {
  std::vector<pollfd> events(sources_.size() + 1, {job_end.get(), POLLIN});
  while (events.back().revents == 0) {
    for (size_t i = 0; i < sources_.size(); ++i) events[i].fd = sources_[i].descriptor_to_poll();
    checked(TEMP_FAILURE_RETRY(::poll(events.data(), events.size(), poll_timeout())),
            "cannot poll");
    for (size_t i = 0; i < sources_.size(); ++i) {
      if (events[i].revents != 0) sources_[i].read(now());
    }
    pass_on_what_is_due();
  }
  for (Source& source : sources_) source.drain(now());
  pass_on_what_is_due();
}

Relay::Time Relay::due_time(const Source& source) const {
  if (!source.has_text_to_show()) return kNever;
  const Time at_once = source.waiting_since();
  if (&source == open_.owner) return at_once;
  // A progress bar draws itself whole again, so it gives way to lines.
  const bool gives_way = open_.bytes > kLongestLine || (open_.is_redrawn && source.has_lines());
  if (open_.owner != nullptr && !gives_way) return at_once + kInterruptAfter;
  return source.has_lines() || source.is_full() ? at_once : at_once + kShowUnfinishedAfter;
}

int Relay::poll_timeout() const {
  Time first = kNever;
  for (const Source& source : sources_) first = std::min(first, due_time(source));
  if (first == kNever) return -1;
  return std::max(std::chrono::ceil<milliseconds>(first - now()), milliseconds(0)).count();
}

void Relay::pass_on_what_is_due() {
  // Its owner may be about to finish the open line.
  if (open_.owner != nullptr && open_.owner->has_text_to_show()) pass_on(*open_.owner);
  for (Source& source : sources_) {
    if (due_time(source) <= now()) pass_on(source);
  }
}

void Relay::pass_on(Source& source) {
  const std::string taken = source.take(now());
  std::string_view text = taken;
  // The interruption has ended that line already.
  if (interrupted_.erase(&source) != 0 && text.starts_with('\n')) text.remove_prefix(1);
  if (text.empty()) return;
  if (open_.owner != nullptr && open_.owner != &source) {
    interrupted_.insert(std::exchange(open_, {}).owner);
    write("\n");
  }
  write(add_labels(source, text));
}

/// A label starts each line, and also each redrawing of one, which would wipe out the first.
std::string Relay::add_labels(Source& source, std::string_view text) {
  std::string labelled;
  while (!text.empty()) {
    if (open_.owner == nullptr || (open_.is_at_margin && !returns_to_margin(text.front()))) {
      labelled += source.label();
    }
    const size_t visible = std::ranges::find_if(text, returns_to_margin) - text.begin();
    const std::string_view piece = text.substr(0, visible + 1);
    text.remove_prefix(piece.size());
    labelled += piece;
    if (piece.ends_with('\n')) {
      open_ = {};
    } else {
      open_ = {.owner = &source,
               .bytes = open_.bytes + piece.size(),
               .is_redrawn = open_.is_redrawn || piece.ends_with('\r'),
               .is_at_margin = piece.ends_with('\r')};
    }
  }
  return labelled;
}

void Relay::write(std::string_view text) {
  const Time start = Clock::now();
  while (!text.empty()) {
    const ssize_t written = ::write(destination_, text.data(), text.size());
    if (written < 0 && (errno == EAGAIN || errno == EINTR)) {
      // Whoever shares the destination with us may have made it non-blocking.
      pollfd writable{destination_, POLLOUT};
      ::poll(&writable, 1, -1);
    } else {
      text.remove_prefix(checked(written, "cannot write the ranks' output"));
    }
  }
  time_writing_ += Clock::now() - start;
}

}  // namespace dist_c10d::cli
