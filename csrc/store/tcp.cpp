// The constructors of the stores that libtorch implements.
#include <algorithm>
#include <cerrno>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/background.h"
#include "base/limits.h"
#include "base/process.h"
#include "base/socket.h"
#include "base/text.h"
#include "dist_c10d/errors.h"
#include "store/c10d_store.h"

namespace dist_c10d {
namespace {

/// The first of the addresses on which this host can listen.
Descriptor listen_on_any(const std::vector<Address>& addresses, const std::string& description) {
  for (const Address& address : addresses) {
    if (Descriptor listener = listen_on(address)) return listener;
    if (errno == EADDRINUSE) {
      throw StoreError("cannot serve ", description, ": the port is already in use");
    }
  }
  throw StoreError(system_error_text("cannot serve " + description));
}

/// libtorch's own retries are a second apart, fill the log and ignore Ctrl-C.
Address wait_for_server(const std::vector<Address>& addresses, const std::string& description,
                        const Deadline& deadline) {
  auto reached = addresses.end();
  std::string failure;
  const bool is_up = deadline.poll_until([&] {
    reached = std::ranges::find_if(addresses, [&](const Address& address) {
      const Descriptor probe = connect_to(address, deadline);
      if (!probe) failure = system_error_text("");
      // While nothing listens, the kernel may pick the same port for our end, and connect it to
      // itself.
      return probe && Address::of(probe).port() != address.port();
    });
    return reached != addresses.end();
  });
  if (!is_up) {
    throw StoreError("could not reach ", description, " within ", describe(deadline.timeout()),
                     failure);
  }
  return *reached;
}

std::shared_ptr<StoreConnection> open_tcp(const std::string& host, int64_t port,
                                          const TCPStoreOptions& options) {
  if (host.empty()) throw InvalidArgument("a TCPStore needs a host");
  if (port < (options.is_master ? 0 : 1) || port > UINT16_MAX) {
    throw InvalidArgument("a port must be from 1 to 65535, not ", port);
  }
  const Deadline deadline(resolve_timeout(options.timeout, kStandardTimeout));
  const auto description = [&] { return c10::str("the store at ", host, ":", port); };
  std::optional<std::vector<Address>> addresses;
  try {
    // libuv ends the process if it cannot make its first pipe.
    constexpr int kForEventLoop = 12;
    reserve_descriptors(options.is_master ? kForEventLoop : 2);
    addresses = call_abandonably(deadline, [=] { return Address::resolve(host, port); });
  } catch (const std::system_error& error) {
    throw StoreError("cannot open ", description(), ": ", error.what());
  }
  if (!addresses || addresses->empty()) {
    throw StoreError("cannot find the host ", quote(host), " of the store");
  }
  survive_broken_pipes();

  // A client counts itself in, for which a master made by torch.distributed waits. Ours does not.
  c10d::TCPStoreOptions settings{
      .isServer = options.is_master,
      .numWorkers = 1,
      .waitWorkers = !options.is_master,
      .timeout = std::min<Duration>(deadline.timeout(), std::chrono::days(1))};
  Address address;
  if (options.is_master) {
    // Left to itself, libtorch listens on every interface.
    Descriptor listener = listen_on_any(*addresses, description());
    address = Address::of(listener);
    port = address.port();
    settings.masterListenFd = listener.release();
  }
  settings.port = port;

  std::optional<c10::intrusive_ptr<c10d::TCPStore>> store;
  while (true) {
    if (!options.is_master) address = wait_for_server(*addresses, description(), deadline);
    try {
      store = call_abandonably(deadline, [server = address.numeric_host(), settings] {
        return c10::make_intrusive<c10d::TCPStore>(server, settings);
      });
      break;
    } catch (const std::exception& error) {
      // The last job's server may close while it greets us, and the next one's take its place.
      const bool was_cut_off = dynamic_cast<const c10::DistNetworkError*>(&error) != nullptr;
      if (was_cut_off && !options.is_master && deadline.lasts()) continue;
      throw StoreError("cannot connect to ", description(), ": ", message_of(error));
    }
  }
  if (!store) {
    throw StoreError(description(), " did not answer within ", describe(deadline.timeout()));
  }
  return connection_to(*std::move(store), description(),
                       Endpoint{host, static_cast<int>(port), options.is_master});
}

}  // namespace

HashStore::HashStore()
    : Store(connection_to(c10::make_intrusive<c10d::HashStore>(), "the in-process store")) {}

TCPStore::TCPStore(const std::string& host, int64_t port, const TCPStoreOptions& options)
    : Store(Store(open_tcp(std::string(trim(host)), port, options)).with_timeout(options.timeout)) {
}

int TCPStore::port() const { return port_of(*this); }

int TCPStore::port_of(const Store& store) { return store.connection().endpoint().value().port; }

}  // namespace dist_c10d
