#include "membership/admission.h"

#include <unistd.h>

#include "base/process.h"
#include "base/text.h"

namespace dist_c10d {
namespace {

using enum Verdict::Kind;

const std::string kInvitation = "invitation";
const std::string kOutsider = "outsider";
// Rank 0 posts again after one to three of these. If it were always as long, one of two jobs on a
// store could always come just after the other.
constexpr Duration kBeat{150};
// Ample time for a process's own rank 0 to post over somebody else's invitation.
constexpr Duration kGraceForOwnInvitation{2000};

/// Left for rank 0, so that it can say why a member never came. Every protocol keeps this layout.
struct Outsider {
  int protocol = kProtocol;
  std::string release;
  bool has_other_key = false;

  static void fields(auto& self, auto& visit) {
    visit(self.protocol, self.release, self.has_other_key);
  }
};

std::string describe_mixed_releases(std::string_view release, int protocol) {
  constexpr size_t kLongestRelease = 64;
  return c10::str("a process tried to join with dist_c10d ",
                  describe_release(release.substr(0, kLongestRelease), protocol),
                  ", while this one runs ", describe_release(version(), kProtocol));
}

}  // namespace

Meeting::Meeting(const Store& store, uint64_t id, Key secret)
    : id(id), store(PrefixStore(hex(id), store), std::move(secret)) {}

Inviter::Inviter(Store store, const Credentials& credentials, const Member& self)
    : store_(std::move(store)),
      credentials_(credentials),
      invitation_{.release = std::string(version()),
                  .sender = encode(Sender{self, host_id(), geteuid(), credentials.source,
                                          credentials.job_name, credentials.is_rejoining})} {
  invite();
}

void Inviter::invite() {
  const uint64_t id = invitation_.id = random_id();
  meeting_.emplace(store_, id, secret_of_meeting(credentials_, id));
  // Bound before the invitation makes its name known, so that nobody else can take the name.
  if (trusts_own_user(credentials_.source)) door_ = Door(id, meeting_->store.key());
  post();
}

void Inviter::post() {
  ++invitation_.beat;
  invitation_.sign(meeting_->store.key());
  store_.set(kInvitation, encode(invitation_));
  next_look_ = Clock::now() + kWaitSlice;
  next_post_ = Clock::now() + kBeat + Duration(random_id() % (2 * kBeat.count()));
}

std::optional<Meeting> Inviter::tend() {
  door_.serve();
  if (Clock::now() < next_look_) return std::nullopt;
  next_look_ = Clock::now() + kWaitSlice / 2;
  const std::string own = encode(invitation_);
  const std::string posted = peek(store_, kInvitation).value_or("");
  Verdict other = posted == own ? Verdict() : judge_.judge(posted);
  if (Clock::now() >= next_post_) {
    // Releases before protocol 1 take whatever is posted for the name of a meeting.
    if (!has_met_old_release_ && PrefixStore(own, store_).check({"arrivals"})) {
      has_met_old_release_ = true;
      TORCH_WARN("dist_c10d: ", describe_outsider());
    }
    post();
  }
  const uint64_t id = other.invitation.id;
  if (other.kind != Ours || id == invitation_.id || std::exchange(last_rival_, id) == id)
    return std::nullopt;
  return Meeting(store_, id, std::move(other.secret));
}

std::string Inviter::describe_outsider() const {
  if (has_met_old_release_) return describe_mixed_releases("", 0);
  const auto note = peek(meeting_->store.unsigned_view(), kOutsider);
  if (!note) return "";
  try {
    const auto [protocol, release, has_other_key] = decode<Outsider>(*note);
    if (protocol != kProtocol) return describe_mixed_releases(release, protocol);
    return has_other_key ? "a process with another key tried to join; see DIST_C10D_KEY"
                         : "a process of another job tried to join";
  } catch (const StoreError&) {
    return "";
  }
}

std::optional<Meeting> Invitee::look() {
  const auto posted = peek(store_, kInvitation);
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

void Invitee::note_obstacle(const Verdict& verdict) {
  // Whoever has the job's own secret knows that rank 0 has it too.
  if (credentials_.source == KeySource::Job && verdict.kind != OtherRelease) return;
  const Invitation& invitation = verdict.invitation;
  if (obstacle_ && obstacle_->verdict.invitation.id == invitation.id) {
    obstacle_->is_alive |= obstacle_->verdict.invitation.beat != invitation.beat;
    return;
  }
  const bool has_no_beat = invitation.protocol == 0;
  obstacle_ = {verdict, Deadline(kGraceForOwnInvitation),
               has_no_beat && credentials_.is_on_store_of_rank_0};
  const Outsider self{.release = std::string(version()), .has_other_key = verdict.kind == OtherKey};
  PrefixStore(hex(invitation.id), store_).set(kOutsider, encode(self));
}

void withdraw_invitation(const Store& store, const Meeting& meeting) {
  meeting.store.erase(kOutsider);
  store.delete_key(kInvitation);
}

}  // namespace dist_c10d
