// What group rank 0 posts in the store to begin a meeting, and what others make of it.
#pragma once

#include "base/member.h"
#include "base/socket.h"
#include "membership/credentials.h"

namespace dist_c10d {

/// Raise it with any change to what members tell each other, or to the layout of their memory.
inline constexpr int kProtocol = 1;

/// Such as "0.3.0 (protocol 1)".
std::string describe_release(std::string_view release, int protocol);

/// Who invites.
struct Sender {
  Member member;
  uint64_t host_id = 0;
  uint32_t user = 0;
  KeySource key_source = KeySource::None;
  std::string job_name;
  bool is_rejoining = false;

  static void fields(auto& self, auto& visit) {
    visit(self.member, self.host_id, self.user, self.key_source, self.job_name, self.is_rejoining);
  }
};

/// Every protocol keeps this layout, so that any two releases can name each other.
struct Invitation {
  int protocol = kProtocol;
  std::string release;
  /// The meeting's, and fresh. It is rank 0's challenge: all that is signed there depends on it.
  uint64_t id = 0;
  /// Grows for as long as rank 0 waits, which tells it from one that has died.
  uint64_t beat = 0;
  /// A `Sender`, in this protocol.
  std::string sender;
  std::string signature;

  /// Nothing if the bytes are no invitation. For those of 0.2.0 and before, the protocol is 0.
  static std::optional<Invitation> parse(std::string_view bytes);
  void sign(const Key& secret);
  bool is_signed_with(const Key& secret) const;

  static void fields(auto& self, auto& visit) {
    visit(self.protocol, self.release, self.id, self.beat, self.sender, self.signature);
  }
};

Key secret_of_meeting(const Credentials& credentials, uint64_t id);

/// Processes of one user on one host need no key in common. The kernel says who is at each end of a
/// Unix socket, and at this one group rank 0 hands its own user the secret of a meeting.
Address secret_address(uint64_t meeting);

struct Verdict {
  enum class Kind : uint8_t { Ours, Undecided, Worthless, OtherRelease, OtherKey, OtherJob };

  Kind kind = Kind::Worthless;
  Invitation invitation;
  /// If it is ours.
  Key secret;
  /// For the last three: why this process cannot join, and what to do about it.
  std::string explanation;
  /// Whether it comes from a job of another name, whatever else differs.
  bool is_of_other_job = false;
};

/// Decides whether invitations are meant for one process.
class InvitationJudge {
 public:
  explicit InvitationJudge(const Credentials& credentials) : credentials_(credentials) {}

  /// After `Undecided`, ask again in a while.
  Verdict judge(std::string_view bytes);

 private:
  /// For the secret of one meeting. If it is over and has none, no process of this user's has one.
  struct SecretRequest {
    uint64_t meeting = 0;
    Descriptor socket;
    std::optional<Key> secret;
    bool is_over = false;
  };

  bool is_of_our_job(const Sender& sender) const;
  /// Never blocks.
  void advance_request();

  const Credentials& credentials_;
  SecretRequest request_;
};

}  // namespace dist_c10d
