// The handle itself, and the calls that only look a group up.
#include "dist_c10d/process_group.h"

#include "base/limits.h"
#include "dist_c10d/setup.h"
#include "frontend/frontend.h"
#include "membership/launcher.h"
#include "membership/recovery.h"
#include "store/connection.h"

namespace dist_c10d {
namespace {

std::shared_ptr<Group> live(const ProcessGroup& handle) { return Frontend::current().get(handle); }

/// The live group's answer or, with no live group, the expected one.
int live_or_expected(const ProcessGroup& handle, int expected, int (Group::*question)() const) {
  if (handle.is_inert()) return -1;
  if (expected >= 0 && !Frontend::current().resolve_or_create(handle)) return expected;
  return (*live(handle).*question)();
}

}  // namespace

ProcessGroup::ProcessGroup(std::string name, int64_t rank, int64_t size, int64_t shard_set)
    : name_(std::move(name)),
      expected_rank_(static_cast<int>(rank)),
      expected_size_(static_cast<int>(size)),
      shard_set_(shard_set) {
  if (name_.empty() || name_.size() > kMaxNameBytes) {
    throw InvalidArgument("a group's name must have from 1 to ", kMaxNameBytes, " bytes, not ",
                          name_.size());
  }
  if (size < -1 || size == 0 || size > kMaxWorldSize || rank < -1 ||
      rank >= (size < 0 ? kMaxWorldSize : size)) {
    throw InvalidArgument("a handle to ", quote(name_), " cannot expect rank ", rank, " of ", size);
  }
}

std::string to_string(const ProcessGroup& handle) {
  if (handle.is_inert()) return quote(handle.name()) + ": no member";
  const int rank = handle.expected_rank();
  const int size = handle.expected_size();
  return concat(quote(handle.name()), ": ", rank < 0 ? "any rank" : concat("rank ", rank), " of ",
                size < 0 ? "any size" : std::to_string(size),
                handle.members() ? concat(", among ranks ", describe_ranks(*handle.members())) : "",
                handle.shard_set() == 0 ? "" : concat(", shard set ", handle.shard_set()));
}

ProcessGroup ProcessGroup::inert(std::string name) {
  ProcessGroup handle(std::move(name));
  handle.inert_ = true;
  return handle;
}

ProcessGroup ProcessGroup::with_members(std::vector<int> global_ranks) const {
  const std::set distinct(global_ranks.begin(), global_ranks.end());
  if (std::ssize(global_ranks) != expected_size_ || distinct.size() != global_ranks.size() ||
      *distinct.begin() < 0 || *distinct.rbegin() >= kMaxWorldSize) {
    throw InvalidArgument("a handle to ", to_string(*this), " cannot have the members [",
                          describe_ranks(global_ranks), "]");
  }
  ProcessGroup copy = *this;
  copy.members_ = std::make_shared<std::vector<int>>(std::move(global_ranks));
  return copy;
}

int ProcessGroup::rank() const { return live_or_expected(*this, expected_rank_, &Group::rank); }
int ProcessGroup::size() const { return live_or_expected(*this, expected_size_, &Group::size); }

std::vector<int> ProcessGroup::ranks() const {
  return inert_ ? std::vector<int>() : live(*this)->spec().global_ranks;
}

GroupStats ProcessGroup::stats() const { return live(*this)->stats(); }

void ProcessGroup::abort() const {
  if (inert_) return;
  const auto group = Frontend::current().get(name_);
  group->abort(group->watch().self().name() + " aborted the group");
}

void ProcessGroup::shutdown() const { destroy_process_group(*this); }

std::optional<ErrorKind> ProcessGroup::error() const {
  const auto cause = inert_ ? std::nullopt : Frontend::current().get(name_)->watch().cause();
  return cause ? std::optional(cause->kind) : std::nullopt;
}

std::vector<int> ProcessGroup::failed_ranks() const {
  return inert_ ? std::vector<int>()
                : Frontend::current().get(name_)->watch().recovery()->failed_ranks();
}

void destroy_process_group(const ProcessGroup& group) {
  Frontend& frontend = Frontend::current();
  if (group.is_inert()) return;
  if (const auto found = frontend.find(group.name())) frontend.destroy({found}, kLongestTimeout);
}

void destroy_process_group() {
  Frontend& frontend = Frontend::current();
  auto groups = frontend.groups();
  std::erase_if(groups, [](const auto& group) { return group->spec().role == Role::TorchBackend; });
  frontend.destroy(groups, kLongestTimeout);
}

bool is_initialized() { return Frontend::current().resolve_or_create({}) != nullptr; }

ProcessGroup get_process_group_by_name(const std::string& name) {
  return Frontend::current().get(name)->name();
}

std::string get_name_of_process_group(const ProcessGroup& group) { return live(group)->name(); }
int get_rank(const ProcessGroup& group) { return group.rank(); }
int get_world_size(const ProcessGroup& group) { return group.size(); }
std::string get_backend(const ProcessGroup& group) { return live(group)->backend_name(); }

int get_group_rank(const ProcessGroup& group, int64_t global_rank) {
  return live(group)->group_rank(global_rank);
}

int get_global_rank(const ProcessGroup& group, int64_t group_rank) {
  return live(group)->global_rank(group_rank);
}

std::vector<int> get_process_group_ranks(const ProcessGroup& group) { return group.ranks(); }

std::function<void()> on_completion(const ProcessGroup& group, CompletionHook hook) {
  if (group.is_inert()) return [] {};
  return live(group)->hooks()->add(std::move(hook));
}

void dump_trace(const std::string& path) { Frontend::current().dump_trace(path); }

WorldInfo world_info() {
  const Launcher launcher;
  const auto or_unknown = [](std::optional<int64_t> value) {
    return static_cast<int>(value.value_or(-1));
  };
  const auto world = Frontend::current().resolve(kWorld);
  if (!world) {
    return {or_unknown(launcher.rank()),         or_unknown(launcher.size()),
            or_unknown(launcher.local_rank()),   or_unknown(launcher.local_size()),
            launcher.master_addr().value_or(""), or_unknown(launcher.master_port())};
  }
  WorldInfo info{.rank = world->rank(), .size = world->size()};
  const Members& members = world->watch().members();
  if (const std::string& host = members[info.rank].host; host.empty()) {
    info.local_rank = or_unknown(launcher.local_rank());
    info.local_size = or_unknown(launcher.local_size());
  } else {
    info.local_rank = static_cast<int>(
        std::ranges::count(members.begin(), members.begin() + info.rank, host, &Member::host));
    info.local_size = static_cast<int>(std::ranges::count(members, host, &Member::host));
  }
  if (const auto& store = world->spec().store; store && store->connection().endpoint()) {
    info.master_addr = store->connection().endpoint()->host;
    info.master_port = store->connection().endpoint()->port;
  }
  return info;
}

}  // namespace dist_c10d
