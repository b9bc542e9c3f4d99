#include "membership/bootstrap.h"

#include <poll.h>

#include <algorithm>

#include "membership/rendezvous.h"

namespace dist_c10d {
namespace {

const std::string kFirstCause = "first cause";

/// What one member has brought to an exchange.
struct Contribution {
  int rank = 0;
  std::string frame;

  static void fields(auto& self, auto& visit) { visit(self.rank, self.frame); }
};

// Connections that have yet to say who they are, beyond one for each member.
constexpr size_t kMaxStrangers = 64;

struct Listening {
  std::string host;
  int port = 0;

  static void fields(auto& self, auto& visit) { visit(self.host, self.port); }
};

Address unix_address(const RosterEntry& entry) {
  return Address::local("dist_c10d." + hex(entry.nonce));
}

}  // namespace

Bootstrap::Bootstrap(const Store& store, const Credentials& credentials, int rank,
                     const std::vector<int>& global_ranks, const std::string& backend, uint64_t job,
                     const Deadline& deadline)
    : rank_(rank), meeting_(store, {}) {
  RosterEntry entry = make_entry(rank, global_ranks, backend);
  entry.job = job;
  entry.channel = overlay_->id();
  // Bound before the entry makes its name known, so that nobody else can take the name.
  local_listener_ = listen_for_members(unix_address(entry));
  roster_ = (rank == 0 ? lead_rendezvous : follow_rendezvous)(store, credentials, entry,
                                                              global_ranks, deadline);
  meeting_ = SignedStore(store, roster_.secret).within(hex(roster_.id) + ".links");
  const auto ids =
      c10::fmap(roster_.entries, [](const RosterEntry& other) { return other.channel; });
  overlay_->introduce(ids, Topology(roster_.host_ids()), rank);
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
  overlay_->finish_linking();
  return std::move(overlay_);
}

std::optional<Cause> Bootstrap::give_up(const Cause& cause) {
  const std::string own = encode(cause);
  std::optional<Cause> first;
  try {
    const auto stored =
        meeting_.with_timeout(timing::kLastStoreRequest).compare_set(kFirstCause, "", own);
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
  for (const int peer : awaited) overlay_->send(peer, "");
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
  wait_uninterruptibly(have_all_voted, timing::kTimeToVote);
  if (!limit.poll_until(have_all_voted)) throw_late(awaited.front(), deadline);
  // A member that gave up said so first, and has voted with nobody.
  try {
    if (!lost || !meeting_.with_timeout(timing::kLastStoreRequest).peek(kFirstCause)) return;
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
  Overlay::read_links();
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
    for (const int peer : tells) overlay_->send(peer, encode(known));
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

void Bootstrap::require(const std::string& objection, const char* prefix,
                        const Deadline& deadline) {
  const std::string first = vote(objection, deadline);
  if (!first.empty()) throw Unavailable(prefix, first);
}

// Each member calls its lower neighbours, and answers the higher ones.
void Bootstrap::make_links(const Deadline& deadline) {
  for (const int peer : overlay_->neighbours()) {
    if (!overlay_->has_link(peer)) unlinked_.insert(peer);
  }
  if (Placement(roster_.host_ids()).hosts() > 1) {
    const auto server = meeting_.unsigned_view().connection().endpoint();
    address_ = require_outward_address(server ? Address::resolve(server->host, server->port)
                                              : std::vector<Address>());
  }
  const bool needs_tcp = !std::ranges::all_of(unlinked_, [&](int peer) { return is_near(peer); });
  if (needs_tcp) {
    outward_listener_ = listen_for_members(Address::resolve(address_, 0).at(0));
    meeting_.set(std::to_string(rank_),
                 encode(Listening{address_, Address::of(outward_listener_).port()}));
  }
  shake_hands(deadline);
  local_listener_.close();
  outward_listener_.close();
  callers_.clear();
  overlay_->tolerate_silence(deadline.timeout());
  // After this, all have read the roster, and none looks up an address.
  vote("", deadline);
  if (needs_tcp) meeting_.erase(std::to_string(rank_));
}

std::optional<Address> Bootstrap::address_of(int peer) const {
  if (is_near(peer)) return unix_address(roster_.entries[peer]);
  const auto published = meeting_.peek(std::to_string(peer));
  if (!published) return std::nullopt;
  const auto [host, port] = decode<Listening>(*published);
  return Address::resolve(host, port).at(0);
}

bool Bootstrap::has_stopped_listening(int peer) const {
  const auto address = address_of(peer);
  return address && !connect_to(*address, Deadline(timing::kLongestRoundTrip)) &&
         errno == ECONNREFUSED;
}

Link Bootstrap::call(int peer, const Deadline& deadline) const {
  std::optional<Address> address;
  deadline.poll_until([&] {
    check_connected();
    return (address = address_of(peer)).has_value();
  });
  if (!address) throw_lost(peer);
  Descriptor socket;
  deadline.poll_until([&] {
    socket = connect_to(*address, deadline);
    return socket || errno != EAGAIN;  // A Unix listener's queue is full.
  });
  if (!socket && (errno == ECONNREFUSED || errno == ECONNRESET)) throw_lost(peer);
  if (!socket) throw StoreError(system_error_text("cannot connect to " + name_of(peer)));
  Link link(std::move(socket));
  link.send(roster_.greeting(rank_, peer));
  return link;
}

void Bootstrap::shake_hands(const Deadline& deadline) {
  for (const int peer : unlinked_) {
    if (peer < rank_) calls_.emplace(peer, call(peer, deadline));
  }
  std::optional<int> gone;
  while (!unlinked_.empty()) {
    const int awaited = *unlinked_.begin();
    check_connected();
    if (!deadline.lasts()) {
      throw StoreError(name_of(awaited), " joined the rendezvous, but did not connect within ",
                       describe(deadline.timeout()));
    }
    std::vector<pollfd> watched = {{local_listener_.get(), POLLIN},
                                   {outward_listener_.get(), POLLIN}};
    for (const auto& [peer, call] : calls_) watched.push_back({call.socket().get(), POLLIN});
    for (const Link& caller : callers_) watched.push_back({caller.socket().get(), POLLIN});
    if (poll(watched.data(), watched.size(), timing::kLongestRoundTrip.count()) == 0 &&
        awaited > rank_) {
      // A member connects before it stops listening, so that gets another look.
      if (gone == awaited) throw_lost(awaited);
      if (has_stopped_listening(awaited)) gone = awaited;
    }

    for (const pollfd& listener : std::span(watched).first(2)) {
      if (listener.revents == 0) continue;
      Descriptor socket =
          accept_from(listener.fd == local_listener_.get() ? local_listener_ : outward_listener_);
      if (!socket && (errno == EMFILE || errno == ENFILE))
        throw StoreError(system_error_text("cannot accept a member's connection"));
      if (socket) callers_.emplace_back(std::move(socket));
    }
    admit();
    const auto has_news = [](const pollfd& socket) { return socket.revents != 0; };
    if (std::ranges::any_of(std::span(watched).subspan(2, calls_.size()), has_news))
      take_answers(deadline);
  }
}

void Bootstrap::take_answers(const Deadline& deadline) {
  for (auto& [peer, link] : calls_) {
    const auto answer = link.try_receive(Roster::kGreetingBytes);
    if (!answer && link.state() == Link::State::Open) continue;
    if (!answer && !link.has_partial_frame()) {
      link = call(peer, deadline);  // Strangers may have crowded this one out.
      continue;
    }
    // Otherwise somebody else has its address now.
    if (roster_.sender_of(answer.value_or(""), rank_) != peer) throw_lost(peer);
    unlinked_.erase(peer);
    overlay_->add_link(peer, std::move(link));
  }
  std::erase_if(calls_, [](const auto& call) { return !call.second.socket(); });
}

void Bootstrap::admit() {
  callers_.remove_if([&](Link& caller) {
    const auto greeting = caller.try_receive(Roster::kGreetingBytes);
    if (!greeting) return caller.state() != Link::State::Open;
    if (const auto peer = roster_.sender_of(*greeting, rank_);
        peer > rank_ && unlinked_.erase(*peer) != 0) {
      caller.send(roster_.greeting(rank_, *peer));
      overlay_->add_link(*peer, std::move(caller));
    }
    return true;
  });
  while (callers_.size() > kMaxStrangers + unlinked_.size()) callers_.pop_front();
}

}  // namespace dist_c10d
