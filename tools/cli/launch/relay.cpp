#include "cli/launch/relay.h"

#include <poll.h>
#include <sys/ioctl.h>

#include <array>
#include <string_view>

namespace dist_c10d::cli {
namespace {

/// Output that never ends its line is broken here, so that it cannot fill the memory.
constexpr size_t kLongestLine = size_t{16} << 20;

void write_all(int destination, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = ::write(destination, text.data(), text.size());
    if (written < 0 && (errno == EAGAIN || errno == EINTR)) {
      // Whoever shares the destination with us may have made it non-blocking.
      pollfd writable{destination, POLLOUT};
      ::poll(&writable, 1, -1);
    } else {
      text.remove_prefix(checked(written, "cannot write the ranks' output"));
    }
  }
}

}  // namespace

Relay::Relay(Descriptor source, int destination, std::string label)
    : source_(std::move(source)), destination_(destination), label_(std::move(label)) {}

void Relay::advance() {
  if (read_some() == 0) source_.close();
  write_lines(has_ended() || unwritten_.size() > kLongestLine);
}

void Relay::drain() {
  if (has_ended()) return;
  int held = 0;
  checked(::ioctl(source(), FIONREAD, &held), "cannot read the ranks' output");
  while (held > 0) held -= static_cast<int>(read_some());
  source_.close();
  write_lines(true);
}

size_t Relay::read_some() {
  std::array<char, 65536> buffer;
  const size_t count =
      checked(::read(source(), buffer.data(), buffer.size()), "cannot read the ranks' output");
  unwritten_.append(buffer.data(), count);
  return count;
}

void Relay::write_lines(bool unfinished_too) {
  if (unfinished_too && !unwritten_.empty() && unwritten_.back() != '\n') unwritten_ += '\n';
  std::string labelled;
  size_t begin = 0;
  for (size_t end = 0; (end = unwritten_.find('\n', begin)) != std::string::npos; begin = end + 1) {
    labelled.append(label_).append(unwritten_, begin, end + 1 - begin);
  }
  unwritten_.erase(0, begin);
  write_all(destination_, labelled);
}

void run_relays(std::vector<Relay>& relays) {
  std::vector<pollfd> sources(relays.size());
  while (!relays.back().has_ended()) {
    for (size_t i = 0; i < relays.size(); ++i) sources[i] = {relays[i].source(), POLLIN};
    checked(TEMP_FAILURE_RETRY(::poll(sources.data(), sources.size(), -1)), "cannot poll");
    for (size_t i = 0; i < relays.size(); ++i) {
      if (sources[i].revents != 0) relays[i].advance();
    }
  }
  for (Relay& relay : relays) relay.drain();
}

}  // namespace dist_c10d::cli
