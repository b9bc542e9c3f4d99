#include "membership/invitation.h"

#include <unistd.h>

#include "base/process.h"

namespace dist_c10d {
namespace {

// Bounds what a stranger can put into a message.
constexpr size_t kMaxInvitationBytes = 2048;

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
  return concat(sender.member.name(), " does not share this process's key. It ",
                is_other_user ? "runs as another user and " : "", describe_key(sender.key_source),
                "; this process ", ours,
                ". Give every rank the same secret in DIST_C10D_KEY, or the same file "
                "~/.dist_c10d_key. If that is somebody else's job, meet at another port or path");
}

std::string explain_job(const Sender& sender, const Credentials& own) {
  const auto name = [](const std::string& job) {
    return job.empty() ? "a job with no name" : "the job " + quote(job);
  };
  return concat(sender.member.name(), " belongs to ", name(sender.job_name),
                ", and this process to ", name(own.job_name),
                ". Give each job a port or path of its own. If they are meant to be one, give "
                "every rank the same DIST_C10D_JOB");
}

}  // namespace

std::string describe_release(std::string_view release, int protocol) {
  if (protocol == 0) return "0.2.0 or earlier (protocol 0)";
  return concat(printable(release), " (protocol ", protocol, ")");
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

Address secret_address(uint64_t meeting) {
  return Address::local("dist_c10d.secret." + hex(meeting));
}

bool InvitationJudge::is_of_our_job(const Sender& sender) const {
  return sender.job_name == credentials_.job_name ||
         (sender.job_name.empty() && credentials_.is_rejoining) ||
         (credentials_.job_name.empty() && sender.is_rejoining);
}

void InvitationJudge::advance_request() {
  auto& [meeting, socket, secret, is_over] = request_;
  if (!socket) {
    socket = connect_to(secret_address(meeting), Deadline(kWaitSlice));
    if (!socket && errno == EAGAIN) return;  // Its queue is full.
    if (!socket && errno != ECONNREFUSED)
      throw StoreError(system_error_text("cannot connect to the group's first member"));
  }
  if (socket && is_same_user(socket)) {
    std::string bytes(Key::kBytes, '\0');
    const ssize_t count = recv(socket.get(), bytes.data(), bytes.size(), 0);
    if (count < 0 && errno == EAGAIN) return;
    if (count == std::ssize(bytes)) secret.emplace(std::move(bytes));
  }
  socket.close();
  is_over = true;
}

Verdict InvitationJudge::judge(std::string_view bytes) {
  using enum Verdict::Kind;
  const auto invitation = Invitation::parse(bytes);
  if (!invitation) return {Worthless};
  if (invitation->protocol != kProtocol) {
    return {OtherRelease,
            *invitation,
            {},
            concat("the group's first rank runs dist_c10d ",
                   describe_release(invitation->release, invitation->protocol),
                   " and this process runs ", describe_release(version(), kProtocol),
                   ". Install one release on every host")};
  }
  const auto sender = try_decode<Sender>(invitation->sender);
  if (!sender) return {Worthless};
  const bool is_of_other_job = !is_of_our_job(*sender);

  Key secret = secret_of_meeting(credentials_, invitation->id);
  if (!invitation->is_signed_with(secret) && trusts_own_user(credentials_.source) &&
      trusts_own_user(sender->key_source) && sender->host_id == host_id()) {
    if (request_.meeting != invitation->id) request_ = {invitation->id};
    if (!request_.is_over) advance_request();
    if (!request_.is_over) return {Undecided};
    // Rank 0 stops listening when its meeting is over.
    if (!request_.secret && sender->user == geteuid()) return {Worthless};
    secret = request_.secret.value_or(secret);
  }
  if (!invitation->is_signed_with(secret))
    return {OtherKey, *invitation, {}, explain_key(*sender, credentials_), is_of_other_job};
  if (is_of_other_job)
    return {OtherJob, *invitation, {}, explain_job(*sender, credentials_), is_of_other_job};
  return {Ours, *invitation, std::move(secret)};
}

}  // namespace dist_c10d
