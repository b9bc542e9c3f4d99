// Making, remaking and ending a frontend's groups.
#include <c10/util/ScopeExit.h>

#include <iostream>

#include "base/block_pool.h"
#include "base/process.h"
#include "frontend/frontend.h"
#include "membership/recovery.h"
#include "store/connection.h"

namespace dist_c10d {
namespace {

bool serves_store(const Group& group) {
  const auto& store = group.spec().store;
  return store && store->connection().endpoint() && store->connection().endpoint()->served_here;
}

}  // namespace

Deadline Frontend::deadline_in(Duration timeout, std::function<void()> check) const {
  return Deadline(timeout, [this, check = std::move(check)] {
    check();
    check_wait_();
    const MutexLock lock(mutex_);
    if (abort_reason_) throw Aborted(*abort_reason_);
  });
}

std::shared_ptr<Group> Frontend::open(GroupSpec spec, std::shared_ptr<Hooks> hooks,
                                      const Connect& connect, std::function<void()> check) {
  [[maybe_unused]] static const int kEndsGroupsAtExit = std::atexit(embedding::prepare_for_exit);
  const Deadline deadline = deadline_in(spec.timeout, std::move(check));
  const std::string creating = "creating " + quote(spec.name) + ": ";
  try {
    deadline.lasts();
    Connection connection = connect(spec, deadline);
    auto group = std::make_shared<Group>(std::move(spec), std::move(connection), std::move(hooks));
    group->open([weak = weak_from_this(), rank = group->own_global_rank()] {
      if (const auto self = weak.lock()) self->dump_after_failure(rank);
    });
    return group;
  } catch (const Error& error) {
    throw_error(error.kind(), creating + error.detail());
  } catch (const std::system_error& error) {
    throw Unavailable(creating, error.what());
  }
}

ProcessGroup Frontend::create(GroupSpec spec, const Connect& connect) {
  ProcessGroup handle(spec.name);
  last_creating_generation_ = fork_generation();
  std::vector<std::string> names = {spec.name};
  if (spec.role == Role::World && spec.name != kWorld) names.push_back(kWorld);
  {
    const MutexLock lock(mutex_);
    for (const std::string& name : names) {
      if (!groups_.contains(name) && !names_being_created_.contains(name)) continue;
      throw InvalidArgument(name == kWorld ? "the default group " : "a group named ", quote(name),
                            " already exists; destroy it first");
    }
    names_being_created_.insert(names.begin(), names.end());
  }
  const auto release_names = c10::make_scope_exit([&] {
    const MutexLock lock(mutex_);
    for (const std::string& name : names) names_being_created_.erase(name);
  });
  const auto while_members_live = [world = spec.role == Role::World ? nullptr : resolve(kWorld),
                                   ranks = spec.global_ranks] {
    if (world) world->watch().recovery()->check_alive(ranks);
  };
  bind(names, open(std::move(spec), std::make_shared<Hooks>(), connect, while_members_live));
  return handle;
}

void Frontend::reconnect(const std::shared_ptr<Group>& old, GroupSpec spec, const Connect& connect,
                         const std::function<void()>& check) {
  old->reconnections().add(1);
  const auto uncount = c10::make_scope_exit([&] { old->reconnections().done(); });
  const auto check_not_destroyed = [&, ranks = spec.global_ranks] {
    if (old->is_retired()) throw Aborted(old->watch().self().name(), " destroyed the group");
    old->watch().recovery()->check_none_withdrew(ranks);
  };
  const auto until_aborted = [&, aborts = old->aborts()] {
    check_not_destroyed();
    if (old->aborts() != aborts) throw Aborted(old->watch().self().name(), " aborted the group");
    check();
  };
  old->finish_pending_work(Deadline(old->spec().timeout));
  // Its links stay open until it has a successor, to show which members are gone.
  old->close(/*is_rejoining=*/true);
  try {
    const auto successor = open(std::move(spec), old->hooks(), connect, until_aborted);
    bind(names_of(*old), successor);
    if (old->is_retired()) {
      destroy({successor}, kLongestTimeout);
      check_not_destroyed();
    }
  } catch (const Error& error) {
    old->watch().ping();
    old->watch().wait_for_pongs(Clock::now() + timing::kWaitForPongs);
    old->watch().recovery()->review_blame(/*blames_more=*/error.kind() == ErrorKind::StoreError);
    check_not_destroyed();
    throw;
  }
  old->unlink({});
}

void Frontend::bind(const std::vector<std::string>& names, const std::shared_ptr<Group>& group) {
  std::vector<std::shared_ptr<Group>> replaced;
  std::optional<std::string> abort_reason;
  {
    const MutexLock lock(mutex_);
    for (const std::string& name : names) {
      if (auto node = groups_.extract(name)) replaced.push_back(std::move(node.mapped()));
      if (group) groups_.emplace(name, group);
    }
    // A new job's members must count alike, whatever each did in the last one.
    if (groups_.empty()) numbered_count_ = 0;
    if (!groups_.contains(kWorld) && !groups_.contains(kTorchWorld)) unnamed_counts_.clear();
    abort_reason = abort_reason_;
  }
  if (group && abort_reason) group->abort(*abort_reason);
  if (is_local()) return;
  for (const std::string& name : names) name_observer_(name);
}

void Frontend::destroy(std::vector<std::shared_ptr<Group>> groups, Duration limit, bool is_exit) {
  for (auto& group : groups) {
    if (is_exit) break;  // The others may go on to wait for a replacement.
    group->retire();
    // A reconnection may have ended just before that. A successor keeps the hooks.
    auto current = find(group->name());
    if (current && current->hooks() == group->hooks()) group = std::move(current);
  }
  // Even after Ctrl-C the groups go.
  std::exception_ptr interrupt;
  try {
    const Deadline deadline(limit);
    for (const auto& group : groups) group->finish_pending_work(deadline);
  } catch (const embedding::Interrupt&) {
    if (!is_exit) interrupt = std::current_exception();
  }
  if (is_exit) begin_exit();

  std::shared_ptr<Group> lingering;
  std::vector<std::shared_ptr<Group>> to_check;
  for (const auto& group : groups) {
    const bool others_need_us =
        find(kWorld) == group && serves_store(*group) && !group->watch().has_failed();
    // A program that exits has no use for the calls that this cuts short.
    if (!is_exit || group->watch().has_failed()) to_check.push_back(group);
    bind(names_of(*group), nullptr);
    group->close();
    if (others_need_us && !interrupt) {
      lingering = group;
    } else {
      group->unlink({});
    }
  }
  block_pool::clear();
  if (lingering) lingering->unlink(timing::kStoreLinger);
  if (interrupt) std::rethrow_exception(interrupt);
  for (const auto& group : to_check) group->check_launches_were_sound();
}

void Frontend::abort(const std::string& reason) {
  {
    const MutexLock lock(mutex_);
    if (!abort_reason_) abort_reason_ = reason;
  }
  for (const auto& group : groups()) group->watch().fail({ErrorKind::Aborted, reason});
}

void embedding::prepare_for_exit() {
  if (is_exiting()) return;
  Frontend& frontend = Frontend::of_process();
  try {
    frontend.destroy(frontend.groups(), timing::kPendingWorkAtExit, /*is_exit=*/true);
  } catch (const Error& error) {
    std::cerr << "dist_c10d: " << message_of(error) << '\n';
  }
  wait_for_background_tasks(timing::kThreadsAtExit);
}

}  // namespace dist_c10d
