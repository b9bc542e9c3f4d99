#include "membership/invitation.h"

#include <unistd.h>

#include "base/process.h"
#include "base/text.h"

namespace dist_c10d {
namespace {

// Bounds what a stranger can put into a message.
constexpr size_t kMaxInvitationBytes = 2048;

template <class Record>
std::optional<Record> try_decode(std::string_view bytes) {
  try {
    return decode<Record>(bytes);
  } catch (const StoreError&) {
    return std::nullopt;
  }
}

std::string describe_key(KeySource source) {
  switch (source) {
    case KeySource::None: return "has no key";
    case KeySource::File: return "has the key in its home folder";
    case KeySource::Variable: return "has a key in DIST_C10D_KEY";
    default: return "has a key of its job's own";
  }
}

std::string explain_key(const Sender& sender, const Credentials& own) {
  const std::string ours = own.source == KeySource::None   ? "has no key (" + own.detail + ")"
                           : own.source == KeySource::File ? "has the key in " + quote(own.detail)
                                                           : describe_key(own.source);
  const bool is_other_user = sender.host_id == host_id() && sender.user != geteuid();
  return c10::str(sender.member.name(), " does not share this process's key. It ",
                  is_other_user ? "runs as another user and " : "", describe_key(sender.key_source),
                  "; this process ", ours,
                  ". Give every rank the same secret in DIST_C10D_KEY, or the same file "
                  "~/.dist_c10d_key. If that is somebody else's job, meet at another port or path");
}

std::string explain_job(const Sender& sender, const Credentials& own) {
  const auto name = [](const std::string& job) {
    return job.empty() ? "a job with no name" : "the job " + quote(job);
  };
  return c10::str(sender.member.name(), " belongs to ", name(sender.job_name),
                  ", and this process to ", name(own.job_name),
                  ". Give each job a port or path of its own. If they are meant to be one, give "
                  "every rank the same DIST_C10D_JOB");
}

}  // namespace

std::string describe_release(std::string_view release, int protocol) {
  if (protocol == 0) return "0.2.0 or earlier (protocol 0)";
  return c10::str(printable(release), " (protocol ", protocol, ")");
}

std::optional<Invitation> Invitation::parse(std::string_view bytes) {
  if (bytes.size() == hex(0).size() && bytes.find_first_not_of("0123456789abcdef") == bytes.npos)
    return Invitation{.protocol = 0};
  return bytes.size() > kMaxInvitationBytes ? std::nullopt : try_decode<Invitation>(bytes);
}

void Invitation::sign(const Key& secret) {
  signature = secret.sign("invitation", protocol, release, id, beat, sender);
}

bool Invitation::is_signed_with(const Key& secret) const {
  return secret.has_signed(signature, "invitation", protocol, release, id, beat, sender);
}

Key secret_of_meeting(const Credentials& credentials, uint64_t id) {
  return credentials.key.derive("meeting", id);
}

bool InvitationJudge::is_of_our_job(const Sender& sender) const {
  return sender.job_name == credentials_.job_name ||
         (sender.job_name.empty() && credentials_.is_rejoining) ||
         (credentials_.job_name.empty() && sender.is_rejoining);
}

bool InvitationJudge::has_door_for_us(const Sender& sender) const {
  return trusts_own_user(credentials_.source) && trusts_own_user(sender.key_source) &&
         sender.host_id == host_id();
}

Verdict InvitationJudge::judge(std::string_view bytes) {
  using enum Verdict::Kind;
  const auto invitation = Invitation::parse(bytes);
  if (!invitation) return {Worthless};
  if (invitation->protocol != kProtocol) {
    return {OtherRelease,
            *invitation,
            {},
            c10::str("the group's first rank runs dist_c10d ",
                     describe_release(invitation->release, invitation->protocol),
                     " and this process runs ", describe_release(version(), kProtocol),
                     ". Install one release on every host")};
  }
  const auto sender = try_decode<Sender>(invitation->sender);
  if (!sender) return {Worthless};
  const bool is_of_other_job = !is_of_our_job(*sender);

  Key secret = secret_of_meeting(credentials_, invitation->id);
  if (!invitation->is_signed_with(secret) && has_door_for_us(*sender)) {
    if (!visit_ || visit_->meeting() != invitation->id) visit_.emplace(invitation->id);
    const std::optional<Key>& handed = visit_->secret();
    if (handed) secret = *handed;
    if (!handed && !visit_->is_in_vain()) return {Undecided};
    // A door closes when its meeting is over.
    if (visit_->is_in_vain() && sender->user == geteuid()) return {Worthless};
  }
  if (!invitation->is_signed_with(secret))
    return {OtherKey, *invitation, {}, explain_key(*sender, credentials_), is_of_other_job};
  if (is_of_other_job)
    return {OtherJob, *invitation, {}, explain_job(*sender, credentials_), is_of_other_job};
  return {Ours, *invitation, std::move(secret)};
}

}  // namespace dist_c10d
