// Finding a frontend, and finding groups in it. lifetime.cpp makes and ends them.
#include "frontend/frontend.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "base/hash.h"
#include "base/process.h"
#include "frontend/recorded_groups.h"

namespace dist_c10d {
namespace {

/// libtorch carries a thread's debug info into its forked tasks and its backward passes. Before
/// 2.14 there is no way to add a kind of info, so this borrows one that only its own tests use.
struct LocalFrontend : c10::DebugInfoBase {
  static c10::DebugInfoKind kind() { return c10::DebugInfoKind::TEST_INFO_2; }

  explicit LocalFrontend(std::shared_ptr<Frontend> frontend) : frontend(std::move(frontend)) {}
  std::shared_ptr<Frontend> frontend;
};

// Spares every other program the look at thread-local state.
std::atomic<int> local_frontends = 0;

}  // namespace

Frontend& Frontend::of_process() {
  struct Holder {
    std::shared_ptr<Frontend> frontend = std::make_shared<Frontend>();
  };
  return *process_singleton<Holder>().frontend;
}

Frontend& Frontend::current() {
  if (local_frontends.load(std::memory_order_relaxed) > 0) {
    auto* info = c10::ThreadLocalDebugInfo::get(LocalFrontend::kind());
    if (const auto* local = dynamic_cast<LocalFrontend*>(info)) return *local->frontend;
  }
  return of_process();
}

void Frontend::run_as_current(const std::function<void()>& body) {
  ++local_frontends;
  const auto uncount = c10::make_scope_exit([] { --local_frontends; });
  const c10::DebugInfoGuard guard(LocalFrontend::kind(),
                                  std::make_shared<LocalFrontend>(shared_from_this()));
  body();
}

std::shared_ptr<Group> Frontend::find(const std::string& name) const {
  const MutexLock lock(mutex_);
  const auto found = groups_.find(name);
  return found == groups_.end() ? nullptr : found->second;
}

std::shared_ptr<Group> Frontend::resolve(const std::string& name) const {
  if (auto group = find(name)) [[likely]]
    return group;
  return name == kWorld ? find(kTorchWorld) : nullptr;
}

[[gnu::noinline]] std::shared_ptr<Group> Frontend::get(const std::string& name) const {
  if (auto group = resolve(name)) [[likely]]
    return group;
  park_if_exiting();
  std::set<std::string> live;
  {
    const MutexLock lock(mutex_);
    for (const auto& [live_name, group] : groups_) live.insert(quote(live_name));
  }
  throw GroupNotFound("there is no group ", quote(name), "; ",
                      live.empty() ? "no group is live, so call init_process_group first"
                                   : "the live groups are " + join(live),
                      has_lost_groups_in_a_fork()
                          ? " (this process was forked, and has none of its parent's groups)"
                          : "");
}

std::shared_ptr<Group> Frontend::resolve_or_create(const ProcessGroup& handle) const {
  if (auto group = resolve(handle.name())) [[likely]]
    return group;
  if (is_local() || is_exiting() || has_lost_groups_in_a_fork() || !wants_auto_init())
    return nullptr;
  create_groups_at_first_call(handle);
  return resolve(handle.name());
}

std::shared_ptr<Group> Frontend::get_or_create(const ProcessGroup& handle) const {
  if (auto group = resolve_or_create(handle)) [[likely]]
    return group;
  return get(handle.name());
}

std::shared_ptr<Group> Frontend::get(const ProcessGroup& handle) const {
  if (handle.is_inert())
    throw InvalidArgument("this process is no member of ", quote(handle.name()));
  auto group = get_or_create(handle);
  group->check_expected(handle);
  return group;
}

std::vector<std::shared_ptr<Group>> Frontend::groups() const {
  const MutexLock lock(mutex_);
  std::vector<std::shared_ptr<Group>> all;
  for (const auto& [name, group] : groups_) {
    if (name == group->name()) all.push_back(group);
  }
  // Newest first, and so in the same order on every member.
  std::ranges::sort(all, std::greater(), [](const auto& group) { return group->serial(); });
  return all;
}

std::vector<std::string> Frontend::names_of(const Group& group) const {
  std::vector<std::string> names;
  for (const std::string& name : std::set{group.name(), kWorld}) {
    if (find(name).get() == &group) names.push_back(name);
  }
  return names;
}

std::string Frontend::take_name(const std::vector<int>& global_ranks) {
  constexpr size_t kMostRanksSpelledOut = 8;
  const std::string ranks = global_ranks.size() <= kMostRanksSpelledOut ? join(global_ranks, "_")
                                                                        : hex(digest(global_ranks));
  const MutexLock lock(mutex_);
  return concat("ranks_", ranks, ".", unnamed_counts_[global_ranks]++);
}

std::string Frontend::take_number() {
  const MutexLock lock(mutex_);
  return std::to_string(numbered_count_++);
}

std::vector<GroupTrace> Frontend::traces() const {
  return c10::fmap(groups(), [](const auto& group) { return group->trace(); });
}

void Frontend::dump_trace(const std::string& path) const {
  // There Ctrl-C can end the wait, and a limit on file size is an error and no signal.
  call_abandonably(Deadline(kLongestTimeout), [path = expand_home(path), traces = traces()] {
    write_trace(path, traces);
    return true;
  });
}

void Frontend::dump_after_failure(int global_rank) const {
  const auto folder = environment("DIST_C10D_TRACE_DIR");
  if (!folder) return;
  finish_in_background(
      timing::kTimeToWriteTrace, [folder = *folder, global_rank, traces = traces()] {
        try {
          const std::string path = expand_home(folder);
          std::filesystem::create_directories(path);
          write_trace(concat(path, "/rank", global_rank, ".", getpid(), ".json"), traces);
        } catch (const std::exception& error) {
          TORCH_WARN("dist_c10d: no trace was written: ", printable(message_of(error)));
        }
      });
}

}  // namespace dist_c10d
