#include "membership/rendezvous.h"

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "base/text.h"
#include "membership/admission.h"
#include "store/connection.h"

namespace dist_c10d {
namespace {

const std::string kArrivals = "arrivals";
const std::string kRoster = "roster";
// Once the group is known to be impossible, latecomers have this long to learn why.
constexpr Duration kObjectionGrace{1000};
// After so long with no new entry, rank 0 looks for one that is lost.
constexpr Duration kBetweenAudits{1000};

/// Nothing if somebody has spoilt the counter.
std::optional<int64_t> count_arrivals(const Meeting& meeting, int more) {
  try {
    return meeting.store.unsigned_view().add(kArrivals, more);
  } catch (const InvalidArgument&) {
    return std::nullopt;
  }
}

/// Appends the entries filed since the last call. Returns whether there were any.
bool collect_entries(const Meeting& meeting, std::vector<RosterEntry>& arrivals) {
  const size_t before = arrivals.size();
  while (const auto bytes = meeting.store.peek(std::to_string(arrivals.size() + 1))) {
    arrivals.push_back(decode<RosterEntry>(*bytes));
  }
  return arrivals.size() > before;
}

/// A process may have died before it filled its place, or a stranger have written there.
bool is_any_entry_lost(const Meeting& meeting, const std::vector<RosterEntry>& arrivals) {
  if (count_arrivals(meeting, 0) != std::ssize(arrivals)) return true;
  return !arrivals.empty() &&
         meeting.store.peek(std::to_string(arrivals.size())) != encode(arrivals.back());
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
  std::vector<int> missing;
  for (int rank = 0; rank < std::ssize(global_ranks); ++rank) {
    if (!present.contains(rank)) missing.push_back(global_ranks[rank]);
  }
  std::ranges::sort(missing);
  return c10::str("waited ", describe(deadline.timeout()), " for ",
                  missing.size() == 1 ? "rank " : "ranks ", describe_ranks(missing),
                  " to join the rendezvous");
}

std::string with_remark(const std::string& message, const std::string& remark) {
  return remark.empty() ? message : message + "; " + remark;
}

Roster lead(const Store& store, const Credentials& credentials, const RosterEntry& entry,
            const std::vector<int>& global_ranks, const Deadline& deadline) {
  Inviter inviter(store, credentials, entry.member);
  Roster roster;
  std::vector<RosterEntry> arrivals;
  Deadline audit(kBetweenAudits);
  std::set<std::string> objections;
  std::optional<Deadline> grace;
  const auto invite_again = [&] {
    inviter.invite();
    arrivals.clear();
    return false;
  };
  const bool ended = deadline.poll_until([&] {
    // Another process acts as group rank 0 too. If it is alive, it tells everybody of the clash.
    if (const auto rival = inviter.tend()) file_entry(*rival, entry);
    if (collect_entries(inviter.meeting(), arrivals)) audit = Deadline(kBetweenAudits);
    roster.entries = latest_of_each_process(arrivals);
    roster.objection = find_objection(entry, roster.entries);
    if (roster.objection.empty()) {
      if (std::ssize(roster.entries) + 1 == entry.size) return true;
      if (audit.lasts()) return false;
      audit = Deadline(kBetweenAudits);
      return is_any_entry_lost(inviter.meeting(), arrivals) && invite_again();
    }
    // It may be to a process that has died since, and been replaced. Only the living file again.
    if (!grace && objections.insert(roster.objection).second) return invite_again();
    if (!grace) grace.emplace(kObjectionGrace);
    return !grace->lasts();
  });

  const Meeting& meeting = inviter.meeting();
  roster.id = meeting.id;
  roster.secret = meeting.store.key();
  roster.entries.push_back(entry);
  std::ranges::stable_sort(roster.entries, {}, &RosterEntry::rank);
  if (!ended && roster.objection.empty()) {
    std::set<int> present;
    for (const RosterEntry& arrival : roster.entries) present.insert(arrival.rank);
    roster.objection =
        with_remark(name_missing(present, global_ranks, deadline), inviter.describe_outsider());
  }
  meeting.store.set(kRoster, encode(roster));
  if (!roster.objection.empty() && roster.entries.size() > 1) linger_for_readers(store);
  return roster;
}

std::optional<Roster> read_roster(const Meeting& meeting) {
  const auto bytes = meeting.store.peek(kRoster);
  if (!bytes) return std::nullopt;
  auto roster = decode<Roster>(*bytes);
  roster.secret = meeting.store.key();
  return roster;
}

Roster follow(const Store& store, const Credentials& credentials, const RosterEntry& entry,
              const std::vector<int>& global_ranks, const Deadline& deadline) {
  Invitee invitee(store, credentials);
  // Where this process has filed, with the last to be posted first. That one may be a replay, so
  // the others are watched too, in turn.
  std::deque<Meeting> joined;
  size_t turn = 0;
  std::optional<Roster> roster;
  std::vector<RosterEntry> arrivals;
  const auto is_settled_at = [&](const Meeting& meeting) {
    roster = read_roster(meeting);
    return roster && std::ranges::count(roster->entries, entry.nonce, &RosterEntry::nonce) != 0;
  };
  const bool ended = deadline.poll_until([&] {
    if (joined.size() > 1 && is_settled_at(joined[1 + turn++ % (joined.size() - 1)])) return true;
    if (!joined.empty()) {
      if (is_settled_at(joined.front())) return true;
      // Read ahead of need: when time is up, the store may have gone with its process.
      if (deadline.remaining() < Duration{500}) collect_entries(joined.front(), arrivals);
    }
    const auto invited = invitee.look();
    if (!invited || (!joined.empty() && invited->id == joined.front().id)) return false;
    if (std::erase_if(joined, [&](const Meeting& known) { return known.id == invited->id; }) == 0)
      file_entry(*invited, entry);
    joined.push_front(*invited);
    roster.reset();
    arrivals.clear();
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
  if (joined.empty() || roster || std::ssize(present) + 1 >= entry.size)
    throw StoreError(with_remark(name_missing({}, {global_ranks[0]}, deadline), invitee.doubt()));
  present.insert(0);
  throw StoreError(name_missing(present, global_ranks, deadline));
}

}  // namespace

Roster agree_on_roster(const Store& store, const Credentials& credentials, const RosterEntry& entry,
                       const std::vector<int>& global_ranks, const Deadline& deadline) {
  Roster roster =
      (entry.rank == 0 ? lead : follow)(store, credentials, entry, global_ranks, deadline);
  if (!roster.objection.empty()) throw StoreError(roster.objection);
  if (std::ssize(roster.entries) != entry.size) throw StoreError("the roster has another size");
  return roster;
}

void file_entry(const Meeting& meeting, const RosterEntry& entry) {
  if (const auto place = count_arrivals(meeting, 1))
    meeting.store.set(std::to_string(*place), encode(entry));
}

void linger_for_readers(const Store& store) {
  const auto& endpoint = store.connection().endpoint();
  if (!endpoint || endpoint->is_adopted || endpoint->served_here)
    std::this_thread::sleep_for(5 * kWaitSlice);
}

void forget_roster(const Store& store, const Roster& roster) {
  const Meeting meeting(store, roster.id, roster.secret);
  for (int64_t place = 1; meeting.store.erase(std::to_string(place));) ++place;
  meeting.store.erase(kArrivals);
  meeting.store.erase(kRoster);
  withdraw_invitation(store, meeting);
}

}  // namespace dist_c10d
