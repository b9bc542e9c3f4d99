#include "membership/bootstrap.h"

#include <poll.h>

#include <cerrno>
#include <deque>
#include <utility>

#include "base/process.h"
#include "base/text.h"
#include "base/wire.h"
#include "store/connection.h"

namespace dist_c10d {
namespace {

// Connections that have yet to say who they are, beyond one for each member.
constexpr size_t kMaxStrangers = 64;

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
std::string outward_address(const Store& store) {
  if (const auto names = environment("GLOO_SOCKET_IFNAME")) {
    const auto address = Address::of_interface(std::string(split(*names, ',').front()));
    if (!address)
      throw StoreError("GLOO_SOCKET_IFNAME=", *names, " names no interface with an address");
    return address->numeric_host();
  }
  if (const auto& server = store.connection().endpoint()) {
    for (const Address& address : Address::resolve(server->host, server->port)) {
      const auto source = address.route_source();
      if (source && !source->is_loopback()) return source->numeric_host();
    }
  }
  for (const Address& address : Address::resolve(host_name(), 0)) {
    if (!address.is_loopback()) return address.numeric_host();
  }
  throw StoreError("the group spans hosts, but ", host_name(),
                   " resolves to no address that the others can reach; set GLOO_SOCKET_IFNAME");
}

}  // namespace

Bootstrap::Bootstrap(const Store& store, int rank, const std::vector<int>& global_ranks,
                     const std::string& backend, const Deadline& deadline)
    : rank_(rank), links_(global_ranks.size()) {
  const RosterEntry entry = make_entry(rank, global_ranks, backend);
  // Bound before the entry makes its name known, so that nobody else can take the name.
  Descriptor listener = listen_for_members(unix_address(entry));
  roster_ = agree_on_roster(store, entry, global_ranks, deadline);

  if (roster_.is_on_one_host()) {
    connect_to_lower_ranks([&](int peer) { return unix_address(roster_.entries[peer]); }, deadline);
    accept_higher_ranks(listener, deadline);
    return;
  }

  address_ = outward_address(store);
  listener = listen_for_members(Address::resolve(address_, 0).at(0));
  const PrefixStore addresses(hex(roster_.id) + ".addresses", store);
  addresses.set(std::to_string(rank), encode(Listening{address_, Address::of(listener).port()}));
  const auto address_of = [&](int peer) {
    const std::string key = std::to_string(peer);
    if (!deadline.poll_until([&] { return addresses.check({key}); })) throw_lost(peer);
    const auto [host, port] = decode<Listening>(addresses.get(key));
    return Address::resolve(host, port).at(0);
  };
  connect_to_lower_ranks(address_of, deadline);
  accept_higher_ranks(listener, deadline);
  addresses.delete_key(std::to_string(rank));
}

void Bootstrap::connect_to_lower_ranks(const std::function<Address(int)>& address_of,
                                       const Deadline& deadline) {
  for (int peer = 0; peer < rank_; ++peer) {
    const Address address = address_of(peer);
    Descriptor socket;
    deadline.poll_until([&] {
      socket = connect_to(address, deadline);
      return socket || errno != EAGAIN;  // A Unix listener's queue is full.
    });
    if (!socket) {
      throw StoreError(
          system_error_text("cannot connect to " + roster_.entries[peer].member.name()));
    }
    links_[peer] = Link(std::move(socket));
    links_[peer].send(encode(Greeting{roster_.secret, rank_}));
  }
}

void Bootstrap::accept_higher_ranks(const Descriptor& listener, const Deadline& deadline) {
  std::deque<Link> callers;
  for (int awaited = rank_ + 1; awaited < size();) {
    if (links_[awaited].socket()) {
      ++awaited;
      continue;
    }
    check_connected();
    if (!deadline.lasts()) {
      throw StoreError(roster_.entries[awaited].member.name(),
                       " joined the rendezvous, but did not connect within ",
                       describe(deadline.timeout()));
    }
    std::vector<pollfd> watched = {{.fd = listener.get(), .events = POLLIN}};
    for (const Link& caller : callers)
      watched.push_back({.fd = caller.socket().get(), .events = POLLIN});
    poll(watched.data(), watched.size(), kWaitSlice.count());

    if (Descriptor socket = accept_from(listener)) {
      callers.emplace_back(std::move(socket));
    } else if (errno == EMFILE || errno == ENFILE) {
      throw StoreError(system_error_text("cannot accept a member's connection"));
    }
    for (Link& caller : callers) admit(caller);
    std::erase_if(callers, [](const Link& caller) { return !caller.socket(); });
    if (callers.size() > kMaxStrangers + size()) callers.pop_front();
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
  if (peer > rank_ && peer < size() && !links_[peer].socket()) links_[peer] = std::move(link);
}

void Bootstrap::throw_lost(int peer) const {
  throw PeerLost(roster_.entries[peer].member.name(), " left while the group was being created");
}

void Bootstrap::check_connected() const {
  for (int peer = 0; peer < size(); ++peer) {
    pollfd watched{.fd = links_[peer].socket().get(), .events = POLLRDHUP};
    if (poll(&watched, 1, 0) > 0) throw_lost(peer);
  }
}

std::string Bootstrap::receive(int peer, const Deadline& deadline) {
  if (auto frame = links_[peer].receive(deadline)) return *std::move(frame);
  if (links_[peer].state() != Link::State::Open) throw_lost(peer);
  throw StoreError(roster_.entries[peer].member.name(),
                   " did not finish creating the group within ", describe(deadline.timeout()));
}

std::string Bootstrap::vote(const std::string& objection, const Deadline& deadline) {
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank_) links_[peer].send(objection);
  }
  std::string first;
  for (int peer = 0; peer < size(); ++peer) {
    const std::string theirs = peer == rank_ ? objection : receive(peer, deadline);
    if (first.empty() && !theirs.empty())
      first = roster_.entries[peer].member.name() + ": " + theirs;
  }
  return first;
}

}  // namespace dist_c10d
