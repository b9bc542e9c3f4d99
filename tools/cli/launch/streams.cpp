#include "cli/launch/streams.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <thread>

namespace dist_c10d::cli {
namespace {

/// A standard stream that is closed would give its number to one of our pipes.
void occupy_standard_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(stream, F_GETFD) < 0) checked(::open("/dev/null", O_RDWR), "cannot open /dev/null");
  }
}

std::pair<dev_t, ino_t> identity_of(int stream) {
  struct stat status{};
  checked(::fstat(stream, &status), "cannot examine a standard stream");
  return {status.st_dev, status.st_ino};
}

void run_or_exit(Relay& relay, const Descriptor& job_end) {
  try {
    relay.run(job_end);
  } catch (const std::exception& error) {
    ::dprintf(STDERR_FILENO, "dist-c10d launch: %s\n", error.what());
    ::_exit(1);
  }
}

}  // namespace

Streams::Streams() {
  occupy_standard_streams();
  relays_.emplace_back(STDOUT_FILENO);
  if (identity_of(STDOUT_FILENO) != identity_of(STDERR_FILENO)) relays_.emplace_back(STDERR_FILENO);
}

void Streams::start() {
  for (Relay& relay : relays_) {
    Pipe job_end;
    job_ends_.push_back(std::move(job_end.writer));
    std::packaged_task<void()> task(
        [relay = std::move(relay), end = std::move(job_end.reader)]() mutable {
          run_or_exit(relay, end);
        });
    finished_.push_back(task.get_future());
    std::thread(std::move(task)).detach();
  }
}

bool Streams::finish_within(std::chrono::milliseconds limit) {
  job_ends_.clear();
  const auto deadline = std::chrono::steady_clock::now() + limit;
  return std::ranges::all_of(finished_, [&](const std::future<void>& finished) {
    return finished.wait_until(deadline) == std::future_status::ready;
  });
}

}  // namespace dist_c10d::cli
