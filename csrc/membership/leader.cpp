// Group rank 0's side of a rendezvous.
#include <unistd.h>

#include <algorithm>
#include <map>
#include <thread>
#include <utility>

#include "membership/rendezvous.h"

namespace dist_c10d {
namespace {

std::string describe_mixed_releases(std::string_view release, int protocol) {
  constexpr size_t kLongestRelease = 64;
  return concat("a process tried to join with dist_c10d ",
                describe_release(release.substr(0, kLongestRelease), protocol),
                ", while this one runs ", describe_release(version(), kProtocol));
}

/// Keeps an invitation to its meeting posted.
class Inviter {
 public:
  Inviter(Store store, const Credentials& credentials, const Member& self)
      : store_(std::move(store)),
        credentials_(credentials),
        invitation_{.release = std::string(version()),
                    .sender = encode(Sender{self, host_id(), geteuid(), credentials.source,
                                            credentials.job_name, credentials.is_rejoining})} {
    invite();
  }

  const Meeting& meeting() const { return *meeting_; }

  /// Leaves the present meeting for a fresh one.
  void invite() {
    const uint64_t id = invitation_.id = random_id();
    meeting_.emplace(store_, id, secret_of_meeting(credentials_, id));
    // Bound before the invitation makes its name known, so that nobody else can take the name.
    if (trusts_own_user(credentials_.source)) listener_ = listen_for_members(secret_address(id));
    post();
  }

  /// Call it while waiting. Returns, once, a meeting to which another member of the job invites.
  std::optional<Meeting> tend() {
    hand_out_secret();
    if (Clock::now() < next_look_) return std::nullopt;
    next_look_ = Clock::now() + kWaitSlice / 2;
    const std::string own = encode(invitation_);
    const std::string posted = peek(store_, Meeting::kInvitation).value_or("");
    Verdict other = posted == own ? Verdict() : judge_.judge(posted);
    if (Clock::now() >= next_post_) {
      // Releases before protocol 1 take whatever is posted for the name of a meeting.
      if (!has_met_old_release_ && PrefixStore(own, store_).check({Meeting::kArrivals})) {
        has_met_old_release_ = true;
        TORCH_WARN("dist_c10d: ", describe_outsider());
      }
      post();
    }
    const uint64_t id = other.invitation.id;
    if (other.kind != Verdict::Kind::Ours || id == invitation_.id ||
        std::exchange(last_rival_, id) == id)
      return std::nullopt;
    return Meeting(store_, id, std::move(other.secret));
  }

  /// What is known of a process that could not join, or an empty string. Nobody has signed it.
  std::string describe_outsider() const {
    if (has_met_old_release_) return describe_mixed_releases("", 0);
    const auto note = peek(meeting_->store.unsigned_view(), Meeting::kOutsider);
    const auto outsider = try_decode<Outsider>(note.value_or(""));
    if (!outsider) return "";
    if (outsider->protocol != kProtocol)
      return describe_mixed_releases(outsider->release, outsider->protocol);
    return outsider->has_other_key ? "a process with another key tried to join; see DIST_C10D_KEY"
                                   : "a process of another job tried to join";
  }

 private:
  void post() {
    ++invitation_.beat;
    invitation_.sign(meeting_->store.key());
    store_.set(Meeting::kInvitation, encode(invitation_));
    next_look_ = Clock::now() + kWaitSlice;
    next_post_ = Clock::now() + timing::kInvitationBeat +
                 Duration(random_id() % (2 * timing::kInvitationBeat.count()));
  }

  /// It reads nothing, and answers no more than can have been waiting, so nobody can hold it up.
  void hand_out_secret() const {
    for (int served = 0; listener_ && served < SOMAXCONN; ++served) {
      const Descriptor caller = accept_from(listener_);
      if (!caller) return;
      if (is_same_user(caller))
        send(caller.get(), meeting_->store.key().reveal().data(), Key::kBytes, MSG_NOSIGNAL);
    }
  }

  const Store store_;
  const Credentials& credentials_;
  InvitationJudge judge_{credentials_};
  Invitation invitation_;
  std::optional<Meeting> meeting_;
  Descriptor listener_;
  Clock::time_point next_look_;
  Clock::time_point next_post_;
  uint64_t last_rival_ = 0;
  bool has_met_old_release_ = false;
};

/// Finds entries that are lost: a process may have died before it filled its place, or a stranger
/// have written there.
class Audit {
 public:
  /// Call it while waiting, until the next entry comes.
  bool finds_a_loss(const Meeting& meeting, const std::vector<RosterEntry>& arrivals) {
    if (next_.lasts()) return false;
    next_ = Deadline(timing::kBetweenAudits);
    const bool is_amiss =
        meeting.count_arrivals(0) != std::ssize(arrivals) ||
        (!arrivals.empty() &&
         meeting.store.peek(std::to_string(arrivals.size())) != encode(arrivals.back()));
    // The first time, a member may be just between taking its place and filling it.
    return std::exchange(was_amiss_, is_amiss) && is_amiss;
  }

 private:
  Deadline next_{timing::kBetweenAudits};
  bool was_amiss_ = false;
};

/// A process that gave up and came again has filed twice.
std::vector<RosterEntry> latest_of_each_process(const std::vector<RosterEntry>& arrivals) {
  std::map<std::tuple<int, uint64_t, int64_t>, const RosterEntry*> latest;
  for (const RosterEntry& entry : arrivals) {
    latest[{entry.rank, entry.host_id, entry.member.pid}] = &entry;
  }
  return c10::fmap(latest, [](const auto& of_process) { return *of_process.second; });
}

std::string find_objection(const RosterEntry& leader, const std::vector<RosterEntry>& arrivals) {
  std::vector<const RosterEntry*> by_rank(leader.size);
  by_rank[0] = &leader;
  for (const RosterEntry& entry : arrivals) {
    const auto disagree = [&](const char* on, const auto& ours, const auto& theirs) {
      return concat("the ranks disagree on the ", on, ": ", leader.member.name(), " says ", ours,
                    " and ", entry.member.name(), " says ", theirs);
    };
    if (entry.size != leader.size) return disagree("world size", leader.size, entry.size);
    if (entry.backend != leader.backend) return disagree("backend", leader.backend, entry.backend);
    if (entry.rank < 0 || entry.rank >= leader.size)
      return entry.member.name() + " has no valid rank";
    if (const RosterEntry* other = std::exchange(by_rank[entry.rank], &entry)) {
      return concat("two processes claim one rank: ", other->member.name(), " and ",
                    entry.member.name());
    }
  }
  return "";
}

}  // namespace

Roster lead_rendezvous(const Store& store, const Credentials& credentials, const RosterEntry& entry,
                       const std::vector<int>& global_ranks, const Deadline& deadline) {
  Inviter inviter(store, credentials, entry.member);
  Roster roster;
  std::vector<RosterEntry> arrivals;
  Audit audit;
  std::set<std::string> objections;
  std::optional<Deadline> grace;
  const auto invite_again = [&] {
    inviter.invite();
    arrivals.clear();
    audit = {};
    return false;
  };
  const bool ended = deadline.poll_until([&] {
    // Another process acts as group rank 0 too. If it is alive, it tells everybody of the clash.
    if (const auto rival = inviter.tend()) rival->file(entry);
    if (inviter.meeting().collect(arrivals)) audit = {};
    roster.entries = latest_of_each_process(arrivals);
    roster.objection = find_objection(entry, roster.entries);
    if (roster.objection.empty()) {
      if (std::ssize(roster.entries) + 1 == entry.size) return true;
      return audit.finds_a_loss(inviter.meeting(), arrivals) && invite_again();
    }
    // It may be to a process that has died since, and been replaced. Only the living file again.
    if (!grace && objections.insert(roster.objection).second) return invite_again();
    if (!grace) grace.emplace(timing::kObjectionGrace);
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
    roster.objection = name_missing(global_ranks, present, deadline, inviter.describe_outsider());
  }
  meeting.store.set(Meeting::kRoster, encode(roster));
  if (roster.objection.empty()) return roster;
  if (roster.entries.size() > 1) linger_for_readers(store);
  throw StoreError(roster.objection);
}

std::string name_missing(const std::vector<int>& global_ranks, const std::set<int>& present,
                         const Deadline& deadline, const std::string& remark) {
  std::vector<int> missing;
  for (int rank = 0; rank < std::ssize(global_ranks); ++rank) {
    if (!present.contains(rank)) missing.push_back(global_ranks[rank]);
  }
  return concat("waited ", describe(deadline.timeout()), " for ", name_ranks(missing),
                " to join the rendezvous", remark.empty() ? "" : "; ", remark);
}

void linger_for_readers(const Store& store) {
  const auto& endpoint = store.connection().endpoint();
  if (!endpoint || endpoint->is_adopted || endpoint->served_here)
    std::this_thread::sleep_for(timing::kTimeToReadStore);
}

void forget_roster(const Store& store, const Roster& roster) {
  const Meeting meeting(store, roster.id, roster.secret);
  for (int64_t place = 1; meeting.store.erase(std::to_string(place));) ++place;
  for (const char* key : {Meeting::kArrivals, Meeting::kRoster, Meeting::kOutsider})
    meeting.store.erase(key);
  store.delete_key(Meeting::kInvitation);
}

}  // namespace dist_c10d
