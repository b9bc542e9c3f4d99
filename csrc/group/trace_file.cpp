// The record of calls as text: a trace, and the lines of `dist-c10d status`.
#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/descriptor.h"
#include "base/process.h"
#include "group/recorder.h"

namespace dist_c10d {
namespace {

using Json = nlohmann::ordered_json;

std::string dump(const Json& value) {
  return value.dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

/// As text, since a double cannot hold the nanoseconds of a Unix time.
std::string microseconds(std::chrono::nanoseconds time) {
  const int64_t ns = std::max<int64_t>(time.count(), 0);
  return fmt::format("{}.{:03}", ns / 1000, ns % 1000);
}

/// What members that agree have in common.
std::string signature(const CallInfo& call) {
  std::string text = call.name;
  if (call.op) text += concat(" ", to_string(*call.op));
  if (call.dtype != c10::ScalarType::Undefined) text += concat(" ", call.dtype);
  if (call.root >= 0) text += concat(call.number == 0 ? " peer " : " root ", call.root);
  return text;
}

std::string name_event(const char* kind, int process, size_t thread, const std::string& name) {
  return dump(
      {{"ph", "M"}, {"name", kind}, {"pid", process}, {"tid", thread}, {"args", {{"name", name}}}});
}

std::string call_event(const GroupTrace& group, size_t thread, const CallRecord& record,
                       std::chrono::nanoseconds to_unix_time) {
  constexpr std::array<const char*, 3> kStates = {"running", "done", "failed"};
  const auto end = record.state == CallRecord::State::Running ? Clock::now() : record.end;
  const Json arguments = {{"group", group.name},
                          {"group_id", std::to_string(group.id)},
                          {"number", record.call.number},
                          {"bytes", record.call.bytes},
                          {"call", signature(record.call)},
                          {"state", kStates.at(static_cast<size_t>(record.state))}};
  return fmt::format(R"({{"ph":"X","name":{},"ts":{},"dur":{},"pid":{},"tid":{},"args":{}}})",
                     dump(record.call.name),
                     microseconds(record.start.time_since_epoch() + to_unix_time),
                     microseconds(end - record.start), group.global_rank, thread, dump(arguments));
}

std::string summary(const GroupTrace& group) {
  return dump({{"name", group.name},
               {"id", std::to_string(group.id)},
               {"rank", group.global_rank},
               {"ranks", group.global_ranks},
               {"error", group.error ? Json(*group.error) : Json()}});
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
    if (!Deadline(timing::kTimeToReadTrace).poll_until(write_some)) {
      throw InvalidArgument(failure, ": nothing has read from it for ",
                            describe(timing::kTimeToReadTrace));
    }
  }
}

}  // namespace

std::vector<CallState> latest_of(const std::vector<CallRecord>& records) {
  using enum CallRecord::State;
  const auto oldest_running = [&](bool is_message) {
    return std::ranges::find_if(records, [&](const CallRecord& record) {
      return record.state == Running && (record.call.number == 0) == is_message;
    });
  };
  std::vector<CallState> latest;
  const auto add = [&](const CallRecord& record) {
    const auto& [call, start, end, state] = record;
    const std::string name = call.title();
    const double age =
        std::chrono::duration<double>(Clock::now() - (state == Running ? start : end)).count();
    const std::string text =
        state == Running
            ? fmt::format("in {} for {:.1f} s", name, age)
            : fmt::format("{} {} {:.1f} s ago", state == Failed ? "failed" : "finished", name, age);
    latest.push_back({text, state == Running, call.number, call.root});
  };
  if (const auto collective = oldest_running(false); collective != records.end()) {
    add(*collective);
  } else if (!records.empty() && records.back().state != Running) {
    add(records.back());
  }
  if (const auto message = oldest_running(true); message != records.end()) add(*message);
  return latest;
}

void write_trace(const std::string& path, const std::vector<GroupTrace>& groups) {
  const auto to_unix_time =
      std::chrono::system_clock::now().time_since_epoch() - Clock::now().time_since_epoch();
  std::vector<std::string> events;
  std::vector<std::string> summaries;
  for (const GroupTrace& group : groups) {
    summaries.push_back(summary(group));
    const size_t thread = summaries.size();
    const int process = group.global_rank;
    events.push_back(name_event("process_name", process, thread, concat("rank ", process)));
    events.push_back(name_event("thread_name", process, thread, group.name));
    for (const CallRecord& record : group.calls) {
      events.push_back(call_event(group, thread, record, to_unix_time));
    }
  }

  const std::string text = fmt::format("{{\"traceEvents\":[\n{}\n],\"groups\":[\n{}\n]}}\n",
                                       join(events, ",\n"), join(summaries, ",\n"));
  std::error_code left_to_the_write;
  const auto status = std::filesystem::symlink_status(path, left_to_the_write);
  if (exists(status) && !is_regular_file(status)) {
    write_through(path, text);
  } else {
    replace_whole(path, text);
  }
}

}  // namespace dist_c10d
