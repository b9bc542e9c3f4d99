// A bootstrap's links: each member connects to its lower neighbours, and accepts the higher ones.
#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <utility>

#include "base/process.h"
#include "base/text.h"
#include "base/wire.h"
#include "membership/bootstrap.h"
#include "store/connection.h"
#include "store/interfaces.h"

namespace dist_c10d {
namespace {

// Connections that have yet to say who they are, beyond one for each member.
constexpr size_t kMaxStrangers = 64;
constexpr Duration kProbeInterval{100};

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

void Bootstrap::listen_locally(const RosterEntry& own) {
  local_listener_ = listen_for_members(unix_address(own));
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

}  // namespace dist_c10d
