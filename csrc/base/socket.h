// Non-blocking stream sockets, for rendezvous and control messages. No tensor travels on them.
// A function that returns an empty `Descriptor` leaves the reason in errno.
#pragma once

#include <sys/socket.h>

#include <cerrno>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/descriptor.h"
#include "base/waiting.h"

namespace dist_c10d {

struct Address {
  sockaddr_storage storage{};
  socklen_t length = sizeof(storage);

  /// A name in the abstract Unix namespace, which no file backs.
  static Address local(std::string_view name);
  static Address of(const Descriptor& socket);
  /// IPv4 addresses first. Empty if the name is unknown.
  static std::vector<Address> resolve(const std::string& host, int port);

  /// The address from which this host would reach this one.
  std::optional<Address> route_source() const;
  bool is_loopback() const;
  std::string numeric_host() const;
  int port() const;

  const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&storage); }
  sockaddr* raw() { return reinterpret_cast<sockaddr*>(&storage); }
};

/// Whether GLOO_SOCKET_IFNAME names an interface other than loopback.
bool names_outward_interface();

/// The numeric address at which other hosts can reach this one: that of the interface in
/// GLOO_SOCKET_IFNAME, else of the route to `store`, else of the host's name, else of its only
/// interface. Throws `StoreError` if GLOO_SOCKET_IFNAME is wrong.
std::optional<std::string> outward_address(const std::vector<Address>& store);
/// The same, but it throws `StoreError` if there is none.
std::string require_outward_address(const std::vector<Address>& store);

/// Why no name service could ever resolve it, or an empty string.
std::string why_not_a_host(const std::string& text);

Descriptor listen_on(const Address& address);
Descriptor accept_from(const Descriptor& listener);
/// One attempt.
Descriptor connect_to(const Address& address, const Deadline& deadline);

/// Whether the socket became ready for these poll events in time.
bool wait_for(const Descriptor& socket, short events, const Deadline& deadline);

/// Has `epoll` report, with `tag`, each time that `fd` becomes ready. Throws `Unavailable`.
void subscribe(const Descriptor& epoll, int fd, uint32_t events, uint64_t tag);

/// Makes the kernel close a TCP connection whose other end has been silent for about `limit`. A
/// busy or stopped process is not silent: its kernel answers for it.
void close_when_silent(const Descriptor& socket, Duration limit);

/// Whether a TCP connection has sent something that the other host has not acknowledged.
bool awaits_acknowledgement(const Descriptor& socket);

/// Whether a Unix socket's other end belongs to this process's user.
bool is_same_user(const Descriptor& socket);

}  // namespace dist_c10d
