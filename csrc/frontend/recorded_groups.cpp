#include "frontend/recorded_groups.h"

#include <algorithm>

#include "base/process.h"
#include "frontend/init.h"

namespace dist_c10d {
namespace {

struct FirstCall {
  /// Held while the groups are created, so that other threads' first calls wait for them.
  Mutex creating;
  Synchronized<std::vector<ProcessGroup>> noted;
};

/// Those of the handle's group, if it says.
std::vector<int> members_in(const Group& world, const ProcessGroup& handle) {
  if (const std::vector<int>* members = handle.members()) {
    const bool is_member = std::ranges::count(*members, world.own_global_rank()) != 0;
    const auto exists = [&](int rank) { return world.find(rank).has_value(); };
    if (is_member && std::ranges::all_of(*members, exists)) return *members;
    throw WrongShard("the model expects ", to_string(handle), ", but this process is rank ",
                     world.rank(), " of ", world.size());
  }
  if (handle.expected_size() == world.size()) return world.spec().global_ranks;
  if (handle.expected_size() > world.size()) {
    throw WrongShard("the model expects ", to_string(handle), ", but the job has only ",
                     name_ranks(world.spec().global_ranks));
  }
  throw GroupNotFound("the model expects ", to_string(handle), ", and does not say which of the ",
                      world.size(), " ranks are in that group; create it with new_group first");
}

}  // namespace

void create_groups(std::vector<ProcessGroup> handles) {
  Frontend& frontend = Frontend::current();
  if (!frontend.resolve(kWorld)) init_process_group();
  const auto world = frontend.get(kWorld);
  std::erase_if(handles, [](const ProcessGroup& handle) { return handle.is_inert(); });
  // By name, and for each the handle that says most first.
  std::ranges::sort(handles, {}, [](const ProcessGroup& handle) {
    return std::tuple(handle.name(), !handle.members(), handle.expected_size() < 0);
  });
  for (const ProcessGroup& handle : handles) {
    if (!frontend.resolve(handle.name()))
      create_subgroup(*world, members_in(*world, handle), {.name = handle.name()});
  }
}

bool wants_auto_init() { return environment_switch("DIST_C10D_AUTO_INIT") == true; }

void note_for_first_call(const ProcessGroup& handle) {
  if (wants_auto_init() && !Frontend::of_process().resolve(handle.name()))
    process_singleton<FirstCall>().noted.lock()->push_back(handle);
}

void create_groups_at_first_call(const ProcessGroup& handle) {
  FirstCall& first_call = process_singleton<FirstCall>();
  const MutexLock lock(first_call.creating);
  std::vector<ProcessGroup> handles = std::exchange(first_call.noted.lock().value, {});
  handles.push_back(handle);
  create_groups(std::move(handles));
}

}  // namespace dist_c10d
