// The side of a rendezvous that all but group rank 0 take.
#include <algorithm>
#include <deque>

#include "membership/rendezvous.h"

namespace dist_c10d {
namespace {

using enum Verdict::Kind;

/// Watches the invitations.
class Invitee {
 public:
  Invitee(Store store, const Credentials& credentials)
      : store_(std::move(store)), credentials_(credentials) {}

  /// The meeting to which this process is invited now. Throws `StoreError` if a living rank 0 will
  /// not have it, and no other has invited it for a while.
  std::optional<Meeting> look() {
    const auto posted = peek(store_, Meeting::kInvitation);
    Verdict verdict = judge_.judge(posted.value_or(""));
    if (verdict.kind == Undecided) return std::nullopt;
    if (verdict.kind == Ours) {
      doubt_.clear();
      obstacle_.reset();
      return Meeting(store_, verdict.invitation.id, std::move(verdict.secret));
    }
    if (verdict.kind != Worthless) {
      doubt_ = verdict.explanation;
      if (!verdict.is_of_other_job || credentials_.is_on_store_of_rank_0) note_obstacle(verdict);
    }
    if (!obstacle_) return std::nullopt;
    obstacle_->is_alive |= !posted;  // Its group is complete without this process.
    if (obstacle_->is_alive && !obstacle_->grace.lasts())
      throw StoreError(obstacle_->verdict.explanation);
    return std::nullopt;
  }

  /// Why the last invitation was not for this process, or an empty string.
  const std::string& doubt() const { return doubt_; }

 private:
  /// An invitation that, if it is rank 0's, ends this process's hopes.
  struct Obstacle {
    Verdict verdict;
    Deadline grace;
    bool is_alive = false;
  };

  void note_obstacle(const Verdict& verdict) {
    // Whoever has the job's own secret knows that rank 0 has it too.
    if (credentials_.source == KeySource::Job && verdict.kind != OtherRelease) return;
    const Invitation& invitation = verdict.invitation;
    if (obstacle_ && obstacle_->verdict.invitation.id == invitation.id) {
      obstacle_->is_alive |= obstacle_->verdict.invitation.beat != invitation.beat;
      return;
    }
    const bool has_no_beat = invitation.protocol == 0;
    obstacle_ = {verdict, Deadline(timing::kGraceForOwnInvitation),
                 has_no_beat && credentials_.is_on_store_of_rank_0};
    const Outsider self{.release = std::string(version()),
                        .has_other_key = verdict.kind == OtherKey};
    PrefixStore(hex(invitation.id), store_).set(Meeting::kOutsider, encode(self));
  }

  const Store store_;
  const Credentials& credentials_;
  InvitationJudge judge_{credentials_};
  std::string doubt_;
  std::optional<Obstacle> obstacle_;
};

std::optional<Roster> read_roster(const Meeting& meeting) {
  const auto bytes = meeting.store.peek(Meeting::kRoster);
  if (!bytes) return std::nullopt;
  auto roster = decode<Roster>(*bytes);
  roster.secret = meeting.store.key();
  return roster;
}

}  // namespace

Roster follow_rendezvous(const Store& store, const Credentials& credentials,
                         const RosterEntry& entry, const std::vector<int>& global_ranks,
                         const Deadline& deadline) {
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
      if (deadline.remaining() < timing::kLastStoreRequest) joined.front().collect(arrivals);
    }
    const auto invited = invitee.look();
    if (!invited || (!joined.empty() && invited->id == joined.front().id)) return false;
    if (std::erase_if(joined, [&](const Meeting& known) { return known.id == invited->id; }) == 0)
      invited->file(entry);
    joined.push_front(*invited);
    roster.reset();
    arrivals.clear();
    return false;
  });
  if (ended && !roster->objection.empty()) throw StoreError(roster->objection);
  if (ended && std::ssize(roster->entries) != entry.size)
    throw StoreError("the roster has another size");
  if (ended) return *roster;

  if (roster && roster->objection.empty() && entry.rank < std::ssize(roster->entries)) {
    throw StoreError("waited ", describe(deadline.timeout()), " for rank ", global_ranks[0],
                     " to start a rendezvous; the last one had ",
                     roster->entries[entry.rank].member.name(),
                     ", so two processes may claim one rank");
  }
  std::set<int> present = {0, entry.rank};
  for (const RosterEntry& arrival : arrivals) present.insert(arrival.rank);
  // With no invitation, or with everyone else here, it is the leader who is missing.
  if (joined.empty() || roster || std::ssize(present) >= entry.size)
    throw StoreError(name_missing({global_ranks[0]}, {}, deadline, invitee.doubt()));
  throw StoreError(name_missing(global_ranks, present, deadline));
}

}  // namespace dist_c10d
