#include "membership/bootstrap.h"

#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <utility>

#include "base/process.h"
#include "base/text.h"
#include "base/wire.h"
#include "store/connection.h"
#include "store/interfaces.h"

namespace dist_c10d {
namespace {

// Connections that have yet to say who they are, beyond one for each member.
constexpr size_t kMaxStrangers = 64;
constexpr Duration kProbeInterval{100};
constexpr Duration kTimeToVote{150};
constexpr Duration kTimeToExplain{500};
const std::string kFirstCause = "first cause";

struct Greeting {
  uint64_t secret = 0;
  int rank = 0;

  static void fields(auto& self, auto& visit) { visit(self.secret, self.rank); }
};

struct Listening {
  std::string host;
  int port = 0;

  static void fields(auto& self, auto& visit) { visit(self.host, self.port); }
};

/// What one member has brought to an exchange.
struct Contribution {
  int rank = 0;
  std::string frame;

  static void fields(auto& self, auto& visit) { visit(self.rank, self.frame); }
};

Address unix_address(const RosterEntry& entry) {
  return Address::local("dist_c10d." + hex(entry.nonce));
}

Descriptor listen_for_members(const Address& address) {
  Descriptor listener = listen_on(address);
  if (!listener) throw StoreError(system_error_text("cannot listen for the group's members"));
  return listener;
}

/// Where members on other hosts can reach this one.
std::string address_for_members(const Store& store) {
  const auto& server = store.connection().endpoint();
  const auto address = outward_address(server ? Address::resolve(server->host, server->port)
                                              : std::vector<Address>());
  if (address) return *address;
  throw StoreError("the group spans hosts, but ", host_name(),
                   " resolves to no address that the others can reach; set GLOO_SOCKET_IFNAME");
}

}  // namespace

Bootstrap::Bootstrap(const Store& store, int rank, const std::vector<int>& global_ranks,
                     const std::string& backend, uint64_t job, const Deadline& deadline)
    : rank_(rank), meeting_(store) {
  auto channel = std::make_unique<Channel>();
  RosterEntry entry = make_entry(rank, global_ranks, backend);
  entry.job = job;
  entry.channel = channel->id();
  // Bound before the entry makes its name known, so that nobody else can take the name.
  local_listener_ = listen_for_members(unix_address(entry));
  roster_ = agree_on_roster(store, entry, global_ranks, deadline);
  meeting_ = PrefixStore(hex(roster_.id) + ".links", store);
  std::vector<ChannelId> ids;
  for (const RosterEntry& member : roster_.entries) ids.push_back(member.channel);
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
    const std::string stored =
        meeting_.with_timeout(kTimeToExplain).compare_set(kFirstCause, "", own);
    if (stored != own) first = decode<Cause>(stored);
  } catch (const StoreError&) {
    return std::nullopt;
  }
  // Hanging up is what makes the others look.
  overlay_.reset();
  if (rank_ == 0) linger_for_readers(meeting_);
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
    if (!lost || !meeting_.with_timeout(kTimeToExplain).check({kFirstCause})) return;
  } catch (const StoreError&) {  // NOLINT(bugprone-empty-catch): the store went with it.
  }
  throw_lost(*lost);
}

void Bootstrap::make_links(const Deadline& deadline) {
  for (const int peer : overlay_->neighbours()) {
    if (!channel().has_link(overlay_->id_of(peer))) unlinked_.insert(peer);
  }
  if (!roster_.is_on_one_host()) address_ = address_for_members(meeting_);
  Descriptor outward_listener;
  const bool needs_tcp = !std::ranges::all_of(unlinked_, [&](int peer) { return is_near(peer); });
  if (needs_tcp) {
    outward_listener = listen_for_members(Address::resolve(address_, 0).at(0));
    meeting_.set(std::to_string(rank_),
                 encode(Listening{address_, Address::of(outward_listener).port()}));
  }
  connect_to_lower_ranks(deadline);
  accept_higher_ranks(outward_listener, deadline);
  local_listener_.close();
  outward_listener.close();
  for (const int peer : overlay_->neighbours())
    channel().tolerate_silence(overlay_->id_of(peer), deadline.timeout());
  // After this, all have read the roster, and none looks up an address.
  vote("", deadline);
  if (needs_tcp) meeting_.delete_key(std::to_string(rank_));
}

std::optional<Address> Bootstrap::address_of(int peer) const {
  if (is_near(peer)) return unix_address(roster_.entries[peer]);
  if (!meeting_.check({std::to_string(peer)})) return std::nullopt;
  const auto [host, port] = decode<Listening>(meeting_.get(std::to_string(peer)));
  return Address::resolve(host, port).at(0);
}

bool Bootstrap::has_stopped_listening(int peer) const {
  const auto address = address_of(peer);
  return address && !connect_to(*address, Deadline(kProbeInterval)) && errno == ECONNREFUSED;
}

void Bootstrap::connect_to_lower_ranks(const Deadline& deadline) {
  while (!unlinked_.empty() && *unlinked_.begin() < rank_) {
    const int peer = unlinked_.extract(unlinked_.begin()).value();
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
    if (!socket && errno == ECONNREFUSED) throw_lost(peer);
    if (!socket) throw StoreError(system_error_text("cannot connect to " + name_of(peer)));
    Link link(std::move(socket));
    link.send(encode(Greeting{roster_.secret, rank_}));
    channel().add_link(overlay_->id_of(peer), std::move(link));
  }
}

void Bootstrap::accept_higher_ranks(const Descriptor& outward_listener, const Deadline& deadline) {
  std::deque<Link> callers;
  std::optional<int> gone;
  while (!unlinked_.empty()) {
    const int awaited = *unlinked_.begin();
    check_connected();
    if (!deadline.lasts()) {
      throw StoreError(name_of(awaited), " joined the rendezvous, but did not connect within ",
                       describe(deadline.timeout()));
    }
    std::vector<pollfd> watched = {{.fd = local_listener_.get(), .events = POLLIN},
                                   {.fd = outward_listener.get(), .events = POLLIN}};
    for (const Link& caller : callers)
      watched.push_back({.fd = caller.socket().get(), .events = POLLIN});
    if (poll(watched.data(), watched.size(), kProbeInterval.count()) == 0) {
      // A member connects before it stops listening, so that gets another look.
      if (gone == awaited) throw_lost(awaited);
      if (has_stopped_listening(awaited)) gone = awaited;
    }

    const Descriptor& listener = watched[1].revents != 0 ? outward_listener : local_listener_;
    if (Descriptor socket = accept_from(listener)) {
      callers.emplace_back(std::move(socket));
    } else if (errno == EMFILE || errno == ENFILE) {
      throw StoreError(system_error_text("cannot accept a member's connection"));
    }
    for (Link& caller : callers) admit(caller);
    std::erase_if(callers, [](const Link& caller) { return !caller.socket(); });
    if (callers.size() > kMaxStrangers + unlinked_.size()) callers.pop_front();
  }
}

/// Empties `caller` once it has turned out to be a member, or not to be one.
void Bootstrap::admit(Link& caller) {
  const auto frame = caller.try_receive();
  if (!frame && caller.state() == Link::State::Open) return;
  Link link = std::exchange(caller, {});
  if (!frame || frame->size() != encode(Greeting{}).size()) return;
  if (!frame->starts_with(encode(roster_.secret))) return;
  const int peer = decode<Greeting>(*frame).rank;
  if (unlinked_.erase(peer) != 0) channel().add_link(overlay_->id_of(peer), std::move(link));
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
