// libtorch's TCP store: where it listens, and how its clients find it.
#include "store/tcp.h"

#include <poll.h>

#include <algorithm>
#include <thread>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/background.h"
#include "base/socket.h"
#include "base/text.h"
#include "base/wire.h"
#include "store/c10d_store.h"

namespace dist_c10d {
namespace {

std::string name_of(const Endpoint& server) {
  return concat("the store at ", printable(server.host), ":", server.port);
}

/// Waits for the host's name to resolve.
std::vector<Address> look_up(const Endpoint& server, const Deadline& deadline) {
  const std::string unknown = "cannot find the host " + quote(server.host) + " of the store";
  const Deadline patience(timing::kLookupsBeforeWarning);
  bool has_warned = false;
  do {
    const auto found =
        call_abandonably(deadline, [server] { return Address::resolve(server.host, server.port); });
    if (found && !found->empty()) return *found;
    if (!patience.lasts() && !std::exchange(has_warned, true)) {
      TORCH_WARN("dist_c10d: ", unknown, " yet; is its name right?");
    }
    Deadline(timing::kBetweenLookups).poll_until([&] { return !deadline.lasts(); });
  } while (deadline.lasts());
  throw StoreError(unknown, " within ", describe(deadline.timeout()));
}

/// The first of the addresses that is this host's. Empty if none is.
Descriptor listen_on_any(const std::vector<Address>& addresses, const Endpoint& server) {
  for (const Address& address : addresses) {
    Descriptor listener;
    const bool is_free = Deadline(timing::kTimeToFreePort).poll_until([&] {
      listener = listen_on(address);
      return listener || errno != EADDRINUSE;
    });
    if (listener) return listener;
    if (!is_free)
      throw StoreError("cannot serve ", name_of(server), ": the port is already in use");
    if (errno != EADDRNOTAVAIL && errno != EAFNOSUPPORT)
      throw StoreError(system_error_text("cannot serve " + name_of(server)));
  }
  return {};
}

struct End {
  Descriptor socket;
  /// What came from the other end, and has yet to go out at this one.
  std::string unsent;
};
using Passage = std::array<End, 2>;

/// Returns false once the connection has ended.
bool pass_on(const End& from, End& to) {
  if (to.unsent.empty()) {
    std::array<char, 65536> buffer;
    const ssize_t count = recv(from.socket.get(), buffer.data(), buffer.size(), 0);
    if (count <= 0) return count < 0 && errno == EAGAIN;
    to.unsent.assign(buffer.data(), count);
  }
  const ssize_t sent = send(to.socket.get(), to.unsent.data(), to.unsent.size(), MSG_NOSIGNAL);
  if (sent < 0) return errno == EAGAIN;
  to.unsent.erase(0, sent);
  return true;
}

void admit(const Descriptor& listener, const Address& target, std::vector<Passage>& passages) {
  Descriptor caller = accept_from(listener);
  // Out of descriptors, the listener stays readable.
  if (!caller) return std::this_thread::sleep_for(kWaitSlice);
  Descriptor callee = connect_to(target, Deadline(timing::kLongestConnectAttempt));
  if (!callee) return;
  // It also turns off the kernel's delay of short writes.
  for (const Descriptor* end : {&caller, &callee}) close_when_silent(*end, kLongestTimeout);
  passages.push_back({End{std::move(caller)}, End{std::move(callee)}});
}

void forward(const Descriptor& listener, const Address& target) {
  std::vector<Passage> passages;
  while (true) {
    std::vector<pollfd> watched = {{listener.get(), POLLIN}};
    for (const Passage& ends : passages) {
      for (const int side : {0, 1}) {
        const End& to = ends[1 - side];
        watched.push_back(to.unsent.empty() ? pollfd{ends[side].socket.get(), POLLIN}
                                            : pollfd{to.socket.get(), POLLOUT});
      }
    }
    poll(watched.data(), watched.size(), -1);
    if ((watched.front().revents & POLLHUP) != 0) return;
    for (Passage& ends : passages) {
      if (!pass_on(ends[0], ends[1]) || !pass_on(ends[1], ends[0])) ends = {};
    }
    std::erase_if(passages, [](const Passage& ends) { return !ends[0].socket; });
    if (watched.front().revents != 0) admit(listener, target, passages);
  }
}

/// Passes the connections that come to `listener` on to `target`, until the result is dropped.
/// libtorch's store takes a single listener, and this gives it a second.
std::shared_ptr<void> forward_connections(Descriptor listener, const Address& target) {
  const auto shared = std::make_shared<const Descriptor>(std::move(listener));
  run_in_background([shared, target] { forward(*shared, target); });
  // That frees the port at once, and ends the thread.
  return {nullptr, [shared](void*) { shutdown(shared->get(), SHUT_RDWR); }};
}

struct Listeners {
  Descriptor main;
  /// From loopback, if `main` is on the job's interface in its place.
  std::shared_ptr<void> forwarder;
};

Listeners listen_for_clients(const Endpoint& server, const Deadline& deadline) {
  const std::vector<Address> addresses = look_up(server, deadline);
  Descriptor given = listen_on_any(addresses, server);
  const bool is_out_of_reach = !given || Address::of(given).is_loopback();
  const auto outward =
      server.serves_other_hosts && is_out_of_reach ? outward_address(addresses) : std::nullopt;
  const std::vector<Address> wider =
      outward ? Address::resolve(*outward, server.port) : std::vector<Address>();
  if (!wider.empty() && !wider.front().is_loopback()) {
    if (Descriptor main = listen_on_any(wider, server)) {
      return {std::move(main),
              given ? forward_connections(std::move(given), wider.front()) : nullptr};
    }
  }
  if (given) return {std::move(given)};
  throw StoreError("cannot serve ", name_of(server), ": ", addresses.front().numeric_host(),
                   " is not an address of ", host_name(),
                   ". If it is forwarded here, init_process_group needs GLOO_SOCKET_IFNAME to name "
                   "the interface that it arrives on");
}

/// libtorch's own retries are a second apart, fill the log and ignore Ctrl-C.
Address wait_for_server(const Endpoint& server, const Deadline& deadline) {
  std::vector<Address> addresses = look_up(server, deadline);
  Deadline fresh(timing::kBetweenLookups);
  auto reached = addresses.end();
  std::string failure;
  const auto is_up = [&](const Address& address) {
    const Deadline attempt(std::min(timing::kLongestConnectAttempt, deadline.remaining()),
                           [&] { deadline.lasts(); });
    const Descriptor probe = connect_to(address, attempt);
    if (!probe) failure = system_error_text("");
    // While nothing listens, the kernel may pick the same port for our end, and connect it to
    // itself.
    return probe && Address::of(probe).port() != address.port();
  };
  const auto is_any_up = [&] {
    if (!fresh.lasts() && deadline.remaining() > timing::kBetweenLookups) {
      addresses = look_up(server, deadline);
      fresh = Deadline(timing::kBetweenLookups);
    }
    reached = std::ranges::find_if(addresses, is_up);
    return reached != addresses.end();
  };
  if (deadline.poll_until(is_any_up)) return *reached;
  const std::string numeric = addresses.front().numeric_host();
  throw StoreError("could not reach ", name_of(server), " within ", describe(deadline.timeout()),
                   failure, numeric == server.host ? "" : "; here that name is " + numeric);
}

/// Nothing if a client was cut off: the last job's server may close while it greets us, and the
/// next one's take its place.
c10::intrusive_ptr<c10d::TCPStore> construct(const Endpoint& server, const Address& address,
                                             const c10d::TCPStoreOptions& settings,
                                             const Deadline& deadline) {
  try {
    const auto store = call_abandonably(deadline, [host = address.numeric_host(), settings] {
      return c10::make_intrusive<c10d::TCPStore>(host, settings);
    });
    if (store) return *store;
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    const bool was_cut_off = dynamic_cast<const c10::DistNetworkError*>(&error) != nullptr;
    if (was_cut_off && !server.served_here && deadline.lasts()) return nullptr;
    throw StoreError("cannot connect to ", name_of(server), ": ", message_of(error));
  }
  throw StoreError(name_of(server), " did not answer within ", describe(deadline.timeout()));
}

Endpoint checked_endpoint(const std::string& host, int64_t port, bool is_master) {
  if (host.empty()) throw InvalidArgument("a TCPStore needs a host");
  if (port < (is_master ? 0 : 1) || port > UINT16_MAX)
    throw InvalidArgument("a port must be from 1 to 65535, not ", port);
  return {host, static_cast<int>(port), is_master};
}

/// By a server's host and port, the key that marks this process's last job there.
auto last_jobs() {
  return process_singleton<Synchronized<std::map<std::pair<std::string, int>, std::string>>>()
      .lock();
}

/// Asks in the protocol of libtorch's `TCPStore`: a greeting with its magic number, then a check.
/// Nothing if there is no answer.
std::optional<bool> has_key(const Descriptor& server, const std::string& key,
                            const Deadline& deadline) {
  constexpr std::string_view kGreetingAndCheck("\x00\xce\xf7\x85\x3c\x05", 6);
  constexpr char kIsThere = 0;
  const std::string question = std::string(kGreetingAndCheck) + encode(std::vector{"/" + key});
  char answer = 0;
  send(server.get(), question.data(), question.size(), MSG_NOSIGNAL);
  if (!wait_for(server, POLLIN, deadline) || recv(server.get(), &answer, 1, 0) != 1)
    return std::nullopt;
  return answer == kIsThere;
}

}  // namespace

Store open_tcp(Endpoint server, const Deadline& deadline) {
  if (const std::string problem = why_not_a_host(server.host); !problem.empty())
    throw InvalidArgument(quote(server.host), " cannot be the store's host: ", problem);
  survive_broken_pipes();
  // A client counts itself in, for which a master made by torch.distributed waits. Ours does not.
  c10d::TCPStoreOptions settings{
      .port = static_cast<uint16_t>(server.port),
      .isServer = server.served_here,
      .numWorkers = 1,
      .waitWorkers = !server.served_here,
      .timeout = std::min<Duration>(deadline.timeout(), std::chrono::days(1))};
  c10::intrusive_ptr<c10d::TCPStore> store;
  Listeners listeners;
  try {
    // libuv ends the process if it cannot make its first pipe.
    constexpr int kForEventLoop = 12;
    reserve_descriptors(server.served_here ? kForEventLoop : 2);
    if (server.served_here) {
      // Left to itself, libtorch listens on every interface.
      listeners = listen_for_clients(server, deadline);
      const Address address = Address::of(listeners.main);
      server.is_loopback_only = address.is_loopback();
      server.port = settings.port = address.port();
      settings.masterListenFd = listeners.main.release();
      store = construct(server, address, settings, deadline);
    }
    while (!store) store = construct(server, wait_for_server(server, deadline), settings, deadline);
  } catch (const std::system_error& error) {
    throw StoreError("cannot open ", name_of(server), ": ", error.what());
  }
  return Store(connection_to(std::move(store), name_of(server), server, listeners.forwarder));
}

TCPStore::TCPStore(const std::string& host, int64_t port, const TCPStoreOptions& options)
    : Store(open_tcp(checked_endpoint(std::string(trim(host)), port, options.is_master),
                     Deadline(resolve_timeout(options.timeout, kStandardTimeout)))
                .with_timeout(options.timeout)) {}

int TCPStore::port() const { return port_of(*this); }

int TCPStore::port_of(const Store& store) { return store.connection().endpoint().value().port; }

void remember_job(const Endpoint& server, std::string key) {
  last_jobs().value[{server.host, server.port}] = std::move(key);
}

void outwait_last_job(const Endpoint& server, const Deadline& deadline) {
  const std::string key = last_jobs().value[{server.host, server.port}];
  if (key.empty()) return;
  for (const Address& address : Address::resolve(server.host, server.port)) {
    // A server that closes drops its clients first, and listens for a moment longer.
    const auto has_gone = [&] {
      const Descriptor socket = connect_to(address, deadline);
      const auto is_last_jobs = socket ? has_key(socket, key, deadline) : false;
      if (is_last_jobs == true) wait_for(socket, POLLIN, deadline);
      return is_last_jobs == false;
    };
    if (deadline.poll_until(has_gone)) continue;
    throw StoreError("waited ", describe(deadline.timeout()),
                     " for rank 0 to destroy the last job's groups");
  }
}

}  // namespace dist_c10d
