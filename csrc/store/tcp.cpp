// libtorch's TCP store: where it listens, and how its clients find it.
#include "store/tcp.h"

#include <algorithm>
#include <cerrno>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/background.h"
#include "base/host_name.h"
#include "base/limits.h"
#include "base/process.h"
#include "base/text.h"
#include "dist_c10d/errors.h"
#include "store/c10d_store.h"
#include "store/forwarder.h"
#include "store/interfaces.h"

namespace dist_c10d {
namespace {

// A container's name may begin to resolve, or move to a new address, after its clients start.
constexpr Duration kBetweenLookups{500};
constexpr Duration kLongestAttempt{3000};
constexpr Duration kLookupsBeforeWarning{10'000};

std::string name_of(const Endpoint& server) {
  return c10::str("the store at ", printable(server.host), ":", server.port);
}

/// Waits for the host's name to resolve.
std::vector<Address> look_up(const Endpoint& server, const Deadline& deadline) {
  const std::string unknown = "cannot find the host " + quote(server.host) + " of the store";
  const Deadline patience(kLookupsBeforeWarning);
  bool has_warned = false;
  do {
    const auto found =
        call_abandonably(deadline, [server] { return Address::resolve(server.host, server.port); });
    if (found && !found->empty()) return *found;
    if (!patience.lasts() && !std::exchange(has_warned, true)) {
      TORCH_WARN("dist_c10d: ", unknown, " yet; is its name right?");
    }
    Deadline(kBetweenLookups).poll_until([&] { return !deadline.lasts(); });
  } while (deadline.lasts());
  throw StoreError(unknown, " within ", describe(deadline.timeout()));
}

/// The first of the addresses that is this host's. Empty if none is.
Descriptor listen_on_any(const std::vector<Address>& addresses, const Endpoint& server) {
  for (const Address& address : addresses) {
    if (Descriptor listener = listen_on(address)) return listener;
    if (errno == EADDRINUSE)
      throw StoreError("cannot serve ", name_of(server), ": the port is already in use");
    if (errno != EADDRNOTAVAIL && errno != EAFNOSUPPORT)
      throw StoreError(system_error_text("cannot serve " + name_of(server)));
  }
  return {};
}

struct Listeners {
  Descriptor main;
  /// From loopback, if `main` is on the job's interface in its place.
  std::shared_ptr<Forwarder> forwarder;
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
              given ? std::make_shared<Forwarder>(std::move(given), wider.front()) : nullptr};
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
  Deadline fresh(kBetweenLookups);
  auto reached = addresses.end();
  std::string failure;
  const auto is_up = [&](const Address& address) {
    const Deadline attempt(std::min(kLongestAttempt, deadline.remaining()),
                           [&] { deadline.lasts(); });
    const Descriptor probe = connect_to(address, attempt);
    if (!probe) failure = system_error_text("");
    // While nothing listens, the kernel may pick the same port for our end, and connect it to
    // itself.
    return probe && Address::of(probe).port() != address.port();
  };
  const auto is_any_up = [&] {
    if (!fresh.lasts() && deadline.remaining() > kBetweenLookups) {
      addresses = look_up(server, deadline);
      fresh = Deadline(kBetweenLookups);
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

}  // namespace dist_c10d
