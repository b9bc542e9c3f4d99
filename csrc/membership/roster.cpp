#include "membership/roster.h"

#include <unistd.h>

#include <algorithm>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "base/limits.h"
#include "base/process.h"
#include "base/text.h"
#include "base/wire.h"
#include "store/connection.h"

namespace dist_c10d {
namespace {

const std::string kInvitation = "invitation";
const std::string kArrivals = "arrivals";
const std::string kRoster = "roster";
// Once the group is known to be impossible, latecomers have this long to learn why.
constexpr Duration kObjectionGrace{1000};

/// Reads without waiting, and without a gap in which another process could delete the key.
std::optional<std::string> peek(const Store& store, const std::string& key) {
  const std::string absent = "-";
  if (!store.check({key})) return std::nullopt;
  const std::string value = store.compare_set(key, absent, absent);
  return value == absent || value.empty() ? std::nullopt : std::optional(value);
}

/// Appends the entries filed since the last call.
void collect_entries(const Store& meeting, std::vector<RosterEntry>& arrivals) {
  while (const auto bytes = peek(meeting, std::to_string(arrivals.size() + 1))) {
    arrivals.push_back(decode<RosterEntry>(*bytes));
  }
}

/// A process that gave up and came again has filed twice.
std::vector<RosterEntry> latest_of_each_process(const std::vector<RosterEntry>& arrivals) {
  std::map<std::tuple<int, uint64_t, int64_t>, const RosterEntry*> latest;
  for (const RosterEntry& entry : arrivals) {
    latest[{entry.rank, entry.host_id, entry.member.pid}] = &entry;
  }
  std::vector<RosterEntry> entries;
  entries.reserve(latest.size());
  for (const auto& [process, entry] : latest) entries.push_back(*entry);
  return entries;
}

std::string find_objection(const RosterEntry& leader, const std::vector<RosterEntry>& arrivals) {
  std::vector<const RosterEntry*> by_rank(leader.size);
  by_rank[0] = &leader;
  for (const RosterEntry& entry : arrivals) {
    const auto disagree = [&](const char* on, const auto& ours, const auto& theirs) {
      return c10::str("the ranks disagree on the ", on, ": ", leader.member.name(), " says ", ours,
                      " and ", entry.member.name(), " says ", theirs);
    };
    if (entry.size != leader.size) return disagree("world size", leader.size, entry.size);
    if (entry.backend != leader.backend) return disagree("backend", leader.backend, entry.backend);
    if (entry.rank < 0 || entry.rank >= leader.size)
      return entry.member.name() + " has no valid rank";
    if (const RosterEntry* other = std::exchange(by_rank[entry.rank], &entry)) {
      return c10::str("two processes claim one rank: ", other->member.name(), " and ",
                      entry.member.name());
    }
  }
  return "";
}

std::string name_missing(const std::set<int>& present, const std::vector<int>& global_ranks,
                         const Deadline& deadline) {
  std::vector<std::string> missing;
  for (int rank = 0; rank < std::ssize(global_ranks); ++rank) {
    if (!present.contains(rank)) missing.push_back(c10::str("rank ", global_ranks[rank]));
  }
  return c10::str("waited ", describe(deadline.timeout()), " for ", join(missing),
                  " to join the rendezvous");
}

/// Returns nothing if another process also acts as group rank 0. The caller then files an entry
/// with that one, which reports the clash to everybody.
std::optional<Roster> lead(const Store& store, const RosterEntry& entry,
                           const std::vector<int>& global_ranks, const Deadline& deadline) {
  Roster roster;
  std::vector<RosterEntry> arrivals;
  const auto meeting = [&] { return PrefixStore(hex(roster.id), store); };
  const auto invite = [&] {
    roster = {.id = random_id(), .secret = random_id()};
    arrivals.clear();
    store.set(kInvitation, hex(roster.id));
  };
  invite();

  std::set<std::string> objections;
  bool displaced = false;
  std::optional<Deadline> grace;
  const bool ended = deadline.poll_until([&] {
    displaced = peek(store, kInvitation) != hex(roster.id);
    collect_entries(meeting(), arrivals);
    roster.entries = latest_of_each_process(arrivals);
    roster.objection = find_objection(entry, roster.entries);
    if (roster.objection.empty()) return displaced || std::ssize(roster.entries) + 1 == entry.size;
    // It may be to a process that has died since, and been replaced. Only the living file again.
    if (!displaced && !grace && objections.insert(roster.objection).second) {
      invite();
      return false;
    }
    if (!grace) grace.emplace(kObjectionGrace);
    return !grace->lasts();
  });
  if (displaced && roster.objection.empty() && std::ssize(roster.entries) + 1 < entry.size) {
    return std::nullopt;
  }

  roster.entries.push_back(entry);
  std::ranges::stable_sort(roster.entries, {}, &RosterEntry::rank);
  if (!ended && roster.objection.empty()) {
    std::set<int> present;
    for (const RosterEntry& arrival : roster.entries) present.insert(arrival.rank);
    roster.objection = name_missing(present, global_ranks, deadline);
  }
  meeting().set(kRoster, encode(roster));
  if (!roster.objection.empty() && roster.entries.size() > 1) linger_for_readers(store);
  return roster;
}

Roster follow(const Store& store, const RosterEntry& entry, const std::vector<int>& global_ranks,
              const Deadline& deadline) {
  std::optional<std::string> joined;
  std::optional<Roster> roster;
  std::vector<RosterEntry> arrivals;
  const bool ended = deadline.poll_until([&] {
    const auto invitation = peek(store, kInvitation);
    if (joined) {
      const PrefixStore meeting(*joined, store);
      if (const auto bytes = peek(meeting, kRoster)) {
        roster = decode<Roster>(*bytes);
        if (std::ranges::count(roster->entries, entry.nonce, &RosterEntry::nonce) != 0) return true;
      }
      // Read ahead of need: when time is up, the store may have gone with its process.
      if (deadline.remaining() < Duration{500}) collect_entries(meeting, arrivals);
    }
    if (invitation && invitation != joined) {
      joined = invitation;
      roster.reset();
      arrivals.clear();
      const PrefixStore meeting(*joined, store);
      meeting.set(std::to_string(meeting.add(kArrivals, 1)), encode(entry));
    }
    return false;
  });
  if (ended) return *roster;

  if (roster && roster->objection.empty() && entry.rank < std::ssize(roster->entries)) {
    throw StoreError("waited ", describe(deadline.timeout()), " for rank ", global_ranks[0],
                     " to start a rendezvous; the last one had ",
                     roster->entries[entry.rank].member.name(),
                     ", so two processes may claim one rank");
  }
  std::set<int> present = {entry.rank};
  for (const RosterEntry& arrival : arrivals) present.insert(arrival.rank);
  // With no invitation, or with everyone else here, it is the leader who is missing.
  if (!joined || roster || std::ssize(present) + 1 >= entry.size) {
    throw StoreError(name_missing({}, {global_ranks[0]}, deadline));
  }
  present.insert(0);
  throw StoreError(name_missing(present, global_ranks, deadline));
}

}  // namespace

Members Roster::members() const {
  Members members;
  for (const RosterEntry& entry : entries) members.push_back(entry.member);
  return members;
}

std::vector<uint64_t> Roster::host_ids() const {
  std::vector<uint64_t> ids;
  ids.reserve(entries.size());
  for (const RosterEntry& entry : entries) ids.push_back(entry.host_id);
  return ids;
}

uint64_t Roster::job() const {
  const auto member = std::ranges::find_if(entries, &RosterEntry::job);
  return member == entries.end() ? id : member->job;
}

bool Roster::is_on_one_host() const {
  return std::ranges::count(entries, entries.front().host_id, &RosterEntry::host_id) ==
         std::ssize(entries);
}

bool Roster::is_crowded() const {
  std::set<int> cores;
  for (const RosterEntry& entry : entries) cores.insert(entry.cores.begin(), entry.cores.end());
  return entries.size() > cores.size();
}

bool Roster::exceeds_a_quota() const {
  std::map<uint64_t, int64_t> sharers;
  for (const RosterEntry& entry : entries) {
    for (const CpuQuota& quota : entry.quotas) {
      if (++sharers[quota.cgroup] > quota.cores) return true;
    }
  }
  return false;
}

RosterEntry make_entry(int rank, const std::vector<int>& global_ranks, const std::string& backend) {
  RosterEntry entry{.nonce = random_id(),
                    .rank = rank,
                    .size = static_cast<int>(global_ranks.size()),
                    .backend = backend,
                    .member = {global_ranks[rank], getpid(), host_name()},
                    .host_id = host_id(),
                    .cores = usable_cores(),
                    .quotas = cpu_quotas()};
  // Only shared memory asks about crowding, and as many cores as members settle the question.
  entry.cores.resize(entry.size > kMaxShmSize ? 0
                                              : std::min(entry.cores.size(), global_ranks.size()));
  return entry;
}

Roster agree_on_roster(const Store& store, const RosterEntry& entry,
                       const std::vector<int>& global_ranks, const Deadline& deadline) {
  std::optional<Roster> roster;
  if (entry.rank == 0) roster = lead(store, entry, global_ranks, deadline);
  if (!roster) roster = follow(store, entry, global_ranks, deadline);
  if (!roster->objection.empty()) throw StoreError(roster->objection);
  if (std::ssize(roster->entries) != entry.size) throw StoreError("the roster has another size");
  return *std::move(roster);
}

void linger_for_readers(const Store& store) {
  const auto& endpoint = store.connection().endpoint();
  if (!endpoint || endpoint->is_adopted || endpoint->served_here)
    std::this_thread::sleep_for(5 * kWaitSlice);
}

void forget_roster(const Store& store, const Roster& roster) {
  const PrefixStore meeting(hex(roster.id), store);
  for (int64_t arrival = meeting.add(kArrivals, 0); arrival > 0; --arrival) {
    meeting.delete_key(std::to_string(arrival));
  }
  meeting.delete_key(kArrivals);
  meeting.delete_key(kRoster);
  store.delete_key(kInvitation);
}

}  // namespace dist_c10d
