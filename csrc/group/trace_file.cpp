#include "group/trace_file.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <fstream>
#include <iomanip>

#include "base/process.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

std::string microseconds(std::chrono::nanoseconds time) {
  const int64_t ns = std::max<int64_t>(time.count(), 0);
  return c10::str(ns / 1000, ".", std::setw(3), std::setfill('0'), ns % 1000);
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
  return c10::str(R"({"ph":"M","name":")", kind, R"(","pid":)", process, R"(,"tid":)", thread,
                  R"(,"args":{"name":)", quote(name), "}}");
}

std::string call_event(const GroupTrace& group, size_t thread, const CallRecord& record) {
  constexpr std::array<const char*, 3> kStates = {"running", "done", "failed"};
  const auto now = Clock::now();
  const auto end = record.state == CallRecord::State::Running ? now : record.end;
  const auto start = std::chrono::system_clock::now() - (now - record.start);
  return c10::str(R"({"ph":"X","name":)", quote(record.call.name),  //
                  R"(,"ts":)", microseconds(start.time_since_epoch()), R"(,"dur":)",
                  microseconds(end - record.start),                       //
                  R"(,"pid":)", group.global_rank, R"(,"tid":)", thread,  //
                  R"(,"args":{"group":)", quote(group.name),              //
                  R"(,"group_id":")", group.id,                           //
                  R"(","number":)", record.call.number,                   //
                  R"(,"bytes":)", record.call.bytes,                      //
                  R"(,"call":)", quote(signature(record.call)),           //
                  R"(,"state":)", quote(kStates.at(static_cast<size_t>(record.state))), "}}");
}

std::string summary(const GroupTrace& group) {
  return c10::str(R"({"name":)", quote(group.name), R"(,"id":")", group.id,  //
                  R"(","rank":)", group.global_rank, R"(,"ranks":[)", join(group.global_ranks),
                  R"(],"error":)", group.error ? quote(*group.error) : "null", "}");
}

}  // namespace

void write_trace(const std::string& path, const std::vector<GroupTrace>& groups) {
  std::vector<std::string> events;
  std::vector<std::string> summaries;
  for (const GroupTrace& group : groups) {
    summaries.push_back(summary(group));
    const size_t thread = summaries.size();
    const int process = group.global_rank;
    events.push_back(name_event("process_name", process, thread, c10::str("rank ", process)));
    events.push_back(name_event("thread_name", process, thread, group.name));
    for (const CallRecord& record : group.calls) {
      events.push_back(call_event(group, thread, record));
    }
  }

  const std::string draft = path + "." + hex(random_id());
  std::ofstream file(draft);
  file << "{\"traceEvents\":[\n"
       << join(events, ",\n") << "\n],\"groups\":[\n"
       << join(summaries, ",\n") << "\n]}\n";
  file.close();
  if (!file || std::rename(draft.c_str(), path.c_str()) != 0) {
    const std::string reason = system_error_text("cannot write " + quote(path));
    std::remove(draft.c_str());
    throw InvalidArgument(reason);
  }
}

}  // namespace dist_c10d
