// Creating a group on all members or on none, and what they tell each other meanwhile.
// linking.cpp makes the links.
#include "membership/bootstrap.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "base/wire.h"
#include "membership/rendezvous.h"

namespace dist_c10d {
namespace {

constexpr Duration kTimeToVote{150};
constexpr Duration kTimeToExplain{500};
const std::string kFirstCause = "first cause";

/// What one member has brought to an exchange.
struct Contribution {
  int rank = 0;
  std::string frame;

  static void fields(auto& self, auto& visit) { visit(self.rank, self.frame); }
};

}  // namespace

Bootstrap::Bootstrap(const Store& store, const Credentials& credentials, int rank,
                     const std::vector<int>& global_ranks, const std::string& backend, uint64_t job,
                     const Deadline& deadline)
    : rank_(rank), meeting_(store, {}) {
  auto channel = std::make_unique<Channel>();
  RosterEntry entry = make_entry(rank, global_ranks, backend);
  entry.job = job;
  entry.channel = channel->id();
  // Bound before the entry makes its name known, so that nobody else can take the name.
  listen_locally(entry);
  roster_ = agree_on_roster(store, credentials, entry, global_ranks, deadline);
  meeting_ = SignedStore(store, roster_.secret).within(hex(roster_.id) + ".links");
  std::vector<ChannelId> ids(roster_.entries.size());
  std::ranges::transform(roster_.entries, ids.begin(), &RosterEntry::channel);
  overlay_ = std::make_unique<Overlay>(std::move(channel), ids, Topology(roster_.host_ids()), rank);
}

std::unique_ptr<Overlay> Bootstrap::establish(c10::function_ref<void()> connect,
                                              const Deadline& deadline) {
  try {
    make_links(deadline);
    connect();
    commit(deadline);
    // The second time, the neighbours speak for their own neighbours too.
    if (overlay_->topology().has_relays()) commit(deadline);
  } catch (const embedding::Interrupt&) {
    give_up({ErrorKind::Aborted, name_of(rank_) + " was interrupted"});
    throw;
  } catch (const Error& error) {
    const bool is_loss = error.kind() == ErrorKind::PeerLost;
    const auto first =
        give_up({error.kind(), (is_loss ? "" : name_of(rank_) + " gave up: ") + error.detail()});
    if (first && (is_loss || error.kind() == ErrorKind::StoreError))
      throw_error(first->kind, first->detail);
    throw;
  } catch (const std::exception& error) {
    give_up({ErrorKind::Unavailable, name_of(rank_) + " gave up: " + message_of(error)});
    throw;
  }
  channel().finish_linking();
  return std::move(overlay_);
}

std::optional<Cause> Bootstrap::give_up(const Cause& cause) {
  const std::string own = encode(cause);
  std::optional<Cause> first;
  try {
    const auto stored = meeting_.with_timeout(kTimeToExplain).compare_set(kFirstCause, "", own);
    if (stored && stored != own) first = decode<Cause>(*stored);
  } catch (const StoreError&) {
    return std::nullopt;
  }
  // Hanging up is what makes the others look.
  overlay_.reset();
  calls_.clear();
  if (rank_ == 0) linger_for_readers(meeting_.unsigned_view());
  return first;
}

void Bootstrap::commit(const Deadline& deadline) {
  // Once this member has voted, the others may count on it. So only time ends its wait and, after
  // the others have had a moment, an interrupt.
  const Deadline limit(deadline.remaining());
  std::vector<int> awaited = overlay_->neighbours();
  for (const int peer : awaited) send(peer, "");
  std::optional<int> lost;
  const auto have_all_voted = [&] {
    take_in();
    std::erase_if(awaited, [&](int peer) {
      if (overlay_->take(peer)) return true;
      if (!has_hung_up(peer)) return false;
      lost = peer;
      return true;
    });
    return awaited.empty();
  };
  wait_uninterruptibly(have_all_voted, kTimeToVote);
  if (!limit.poll_until(have_all_voted)) throw_late(awaited.front(), deadline);
  // A member that gave up said so first, and has voted with nobody.
  try {
    if (!lost || !meeting_.with_timeout(kTimeToExplain).peek(kFirstCause)) return;
  } catch (const StoreError&) {  // NOLINT(bugprone-empty-catch): the store went with it.
  }
  throw_lost(*lost);
}

void Bootstrap::throw_lost(int peer) const {
  throw PeerLost(name_of(peer), " left while the group was being created");
}

void Bootstrap::throw_late(int peer, const Deadline& deadline) const {
  const bool may_be_held_up = overlay_->topology().has_relays();
  throw StoreError(name_of(peer), may_be_held_up ? ", or a member that it waits for," : "",
                   " did not finish creating the group within ", describe(deadline.timeout()));
}

void Bootstrap::take_in() const {
  Channel::read_links();
  overlay_->collect();
}

void Bootstrap::check_connected() const {
  take_in();
  for (const int peer : overlay_->neighbours()) {
    if (has_hung_up(peer)) throw_lost(peer);
  }
}

std::string Bootstrap::receive(int peer, const Deadline& deadline) {
  std::optional<std::string> frame = overlay_->take(peer);
  const auto is_settled = [&] {
    take_in();
    return (frame = overlay_->take(peer)) || has_hung_up(peer);
  };
  if (!frame && !deadline.poll_until(is_settled)) throw_late(peer, deadline);
  if (!frame) throw_lost(peer);
  return *std::move(frame);
}

std::vector<std::string> Bootstrap::swap(const std::string& own, const Deadline& deadline) {
  std::vector<std::string> all(size());
  all[rank_] = own;
  for (const auto& [tells, hears] : overlay_->topology().exchange(rank_)) {
    std::vector<Contribution> known;
    for (int member = 0; member < size(); ++member) {
      if (!all[member].empty()) known.push_back({member, all[member]});
    }
    for (const int peer : tells) send(peer, encode(known));
    for (const int peer : hears) {
      for (auto& [member, frame] : decode<std::vector<Contribution>>(receive(peer, deadline)))
        all.at(member) = std::move(frame);
    }
  }
  return all;
}

std::string Bootstrap::vote(const std::string& objection, const Deadline& deadline) {
  const std::vector<std::string> objections = swap(objection, deadline);
  for (int peer = 0; peer < size(); ++peer) {
    if (!objections[peer].empty()) return name_of(peer) + ": " + objections[peer];
  }
  return "";
}

}  // namespace dist_c10d
