#include "group/trace_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>
#include <fstream>

#include "base/descriptor.h"
#include "base/process.h"
#include "base/waiting.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

constexpr Duration kTimeToRead{5000};

std::string microseconds(std::chrono::nanoseconds time) {
  const int64_t ns = std::max<int64_t>(time.count(), 0);
  return fmt::format("{}.{:03}", ns / 1000, ns % 1000);
}

/// What members that agree have in common.
std::string signature(const CallInfo& call) {
  std::string text = call.name;
  if (call.op) text += c10::str(" ", to_string(*call.op));
  if (call.dtype != c10::ScalarType::Undefined) text += c10::str(" ", call.dtype);
  if (call.root >= 0) text += c10::str(call.number == 0 ? " peer " : " root ", call.root);
  return text;
}

std::string name_event(const char* kind, int process, size_t thread, const std::string& name) {
  return fmt::format(R"({{"ph":"M","name":"{}","pid":{},"tid":{},"args":{{"name":{}}}}})", kind,
                     process, thread, quote(name));
}

std::string call_event(const GroupTrace& group, size_t thread, const CallRecord& record,
                       std::chrono::nanoseconds to_unix_time) {
  constexpr std::array<const char*, 3> kStates = {"running", "done", "failed"};
  const auto end = record.state == CallRecord::State::Running ? Clock::now() : record.end;
  const std::string arguments =
      fmt::format(R"({{"group":{},"group_id":"{}","number":{},"bytes":{},"call":{},"state":"{}"}})",
                  quote(group.name), group.id, record.call.number, record.call.bytes,
                  quote(signature(record.call)), kStates.at(static_cast<size_t>(record.state)));
  return fmt::format(R"({{"ph":"X","name":{},"ts":{},"dur":{},"pid":{},"tid":{},"args":{}}})",
                     quote(record.call.name),
                     microseconds(record.start.time_since_epoch() + to_unix_time),
                     microseconds(end - record.start), group.global_rank, thread, arguments);
}

std::string summary(const GroupTrace& group) {
  return fmt::format(R"({{"name":{},"id":"{}","rank":{},"ranks":{},"error":{}}})",
                     quote(group.name), group.id, group.global_rank, group.global_ranks,
                     group.error ? quote(*group.error) : "null");
}

void replace_whole(const std::string& path, std::string_view text) {
  const std::string draft = path + "." + hex(random_id());
  std::ofstream file(draft);
  file << text;
  file.close();
  if (!file || std::rename(draft.c_str(), path.c_str()) != 0) {
    const std::string reason = system_error_text("cannot write " + quote(path));
    std::remove(draft.c_str());
    throw InvalidArgument(reason);
  }
}

/// Never blocks in the kernel, where a FIFO or a terminal could hold it for ever.
void write_through(const std::string& path, std::string_view text) {
  constexpr int kFlags = O_WRONLY | O_CREAT | O_TRUNC | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
  const std::string failure = "cannot write " + quote(path);
  survive_broken_pipes();
  Descriptor file;
  const auto write_some = [&] {
    if (!file) file = Descriptor(open(path.c_str(), kFlags, 0666));
    if (!file && errno == ENXIO && std::filesystem::is_fifo(path)) return false;  // No reader yet.
    const ssize_t written = file ? write(file.get(), text.data(), text.size()) : -1;
    if (written < 0 && errno == EAGAIN) return false;
    if (written < 0) throw InvalidArgument(system_error_text(failure));
    text.remove_prefix(written);
    return true;
  };
  while (!text.empty()) {
    if (!Deadline(kTimeToRead).poll_until(write_some)) {
      throw InvalidArgument(failure, ": nothing has read from it for ", describe(kTimeToRead));
    }
  }
}

}  // namespace

void write_trace(const std::string& path, const std::vector<GroupTrace>& groups) {
  const auto to_unix_time =
      std::chrono::system_clock::now().time_since_epoch() - Clock::now().time_since_epoch();
  std::vector<std::string> events;
  std::vector<std::string> summaries;
  for (const GroupTrace& group : groups) {
    summaries.push_back(summary(group));
    const size_t thread = summaries.size();
    const int process = group.global_rank;
    events.push_back(name_event("process_name", process, thread, c10::str("rank ", process)));
    events.push_back(name_event("thread_name", process, thread, group.name));
    for (const CallRecord& record : group.calls) {
      events.push_back(call_event(group, thread, record, to_unix_time));
    }
  }

  const std::string text = fmt::format("{{\"traceEvents\":[\n{}\n],\"groups\":[\n{}\n]}}\n",
                                       fmt::join(events, ",\n"), fmt::join(summaries, ",\n"));
  std::error_code left_to_the_write;
  const auto status = std::filesystem::symlink_status(path, left_to_the_write);
  if (exists(status) && !is_regular_file(status)) {
    write_through(path, text);
  } else {
    replace_whole(path, text);
  }
}

}  // namespace dist_c10d
