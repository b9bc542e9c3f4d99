// A bootstrap's links: each member calls its lower neighbours, and answers the higher ones.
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
  if (!roster_.is_on_one_host()) address_ = address_for_members(meeting_.unsigned_view());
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
  for (const int peer : overlay_->neighbours())
    channel().tolerate_silence(overlay_->id_of(peer), deadline.timeout());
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
  return address && !connect_to(*address, Deadline(kProbeInterval)) && errno == ECONNREFUSED;
}

Handshake Bootstrap::call(int peer, const Deadline& deadline) const {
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
  Handshake handshake(std::move(socket), roster_, rank_);
  handshake.greet(peer);
  return handshake;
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
    for (const Handshake& caller : callers_) watched.push_back({caller.socket().get(), POLLIN});
    if (poll(watched.data(), watched.size(), kProbeInterval.count()) == 0 && awaited > rank_) {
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
      if (socket) callers_.emplace_back(std::move(socket), roster_, rank_);
    }
    admit();
    const auto has_news = [](const pollfd& socket) { return socket.revents != 0; };
    if (std::ranges::any_of(std::span(watched).subspan(2, calls_.size()), has_news))
      take_answers(deadline);
  }
}

void Bootstrap::take_answers(const Deadline& deadline) {
  for (auto& [peer, handshake] : calls_) {
    if (!handshake.listen()) continue;
    if (handshake.peer() == peer) {
      add_link(peer, handshake);
    } else if (handshake.has_heard_anything()) {
      throw_lost(peer);  // Somebody else has its address now.
    } else {
      handshake = call(peer, deadline);  // Strangers may have crowded this one out.
    }
  }
  std::erase_if(calls_, [](const auto& call) { return !call.second.socket(); });
}

void Bootstrap::admit() {
  for (Handshake& caller : callers_) {
    if (!caller.listen()) continue;
    if (const auto peer = caller.peer(); peer > rank_ && unlinked_.contains(*peer)) {
      caller.greet(*peer);
      add_link(*peer, caller);
    }
    caller.release();
  }
  std::erase_if(callers_, [](const Handshake& caller) { return !caller.socket(); });
  while (callers_.size() > kMaxStrangers + unlinked_.size()) callers_.pop_front();
}

void Bootstrap::add_link(int peer, Handshake& handshake) {
  unlinked_.erase(peer);
  channel().add_link(overlay_->id_of(peer), Link(handshake.release()));
}

}  // namespace dist_c10d
