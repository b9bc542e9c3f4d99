// How group rank 0 and the others come to share a meeting: a part of the store, and a secret that
// signs what is written there.
//
// The store has one place for an invitation. It may hold an earlier run's, another job's or a
// stranger's, so rank 0 posts its own again and again, and the others wait for one that is theirs.
#pragma once

#include "membership/invitation.h"
#include "store/signed_store.h"

namespace dist_c10d {

struct Meeting {
  Meeting(const Store& store, uint64_t id, Key secret);

  uint64_t id;
  SignedStore store;
};

/// Group rank 0's side.
class Inviter {
 public:
  /// Posts the first invitation.
  Inviter(Store store, const Credentials& credentials, const Member& self);

  const Meeting& meeting() const { return *meeting_; }
  /// Leaves the present meeting for a fresh one.
  void invite();
  /// Call it while waiting. Returns, once, a meeting to which another member of the job invites.
  std::optional<Meeting> tend();
  /// What is known of a process that could not join, or an empty string. Nobody has signed it.
  std::string describe_outsider() const;

 private:
  void post();

  const Store store_;
  const Credentials& credentials_;
  InvitationJudge judge_{credentials_};
  Invitation invitation_;
  std::optional<Meeting> meeting_;
  Door door_;
  Clock::time_point next_look_;
  Clock::time_point next_post_;
  uint64_t last_rival_ = 0;
  bool has_met_old_release_ = false;
};

/// Everybody else's side.
class Invitee {
 public:
  Invitee(Store store, const Credentials& credentials)
      : store_(std::move(store)), credentials_(credentials) {}

  /// The meeting to which this process is invited now. Throws `StoreError` if a living rank 0 will
  /// not have it, and no other has invited it for a while.
  std::optional<Meeting> look();
  /// Why the last invitation was not for this process, or an empty string.
  const std::string& doubt() const { return doubt_; }

 private:
  /// An invitation that, if it is rank 0's, ends this process's hopes.
  struct Obstacle {
    Verdict verdict;
    Deadline grace;
    bool is_alive = false;
  };

  void note_obstacle(const Verdict& verdict);

  const Store store_;
  const Credentials& credentials_;
  InvitationJudge judge_{credentials_};
  std::string doubt_;
  std::optional<Obstacle> obstacle_;
};

/// Deletes the invitation, and what those who could not join have left in its meeting.
void withdraw_invitation(const Store& store, const Meeting& meeting);

}  // namespace dist_c10d
