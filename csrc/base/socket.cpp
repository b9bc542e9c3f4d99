#include "base/socket.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

namespace dist_c10d {
namespace {

Descriptor open_socket(const Address& address, int type = SOCK_STREAM) {
  return Descriptor(socket(address.storage.ss_family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

void set_option(const Descriptor& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof(value));
}

Address copy_of(const sockaddr* raw) {
  Address address;
  address.length = raw->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::memcpy(address.raw(), raw, address.length);
  return address;
}

void put_ipv4_first(std::vector<Address>& addresses) {
  std::ranges::stable_sort(addresses, {},
                           [](const Address& a) { return a.storage.ss_family != AF_INET; });
}

}  // namespace

Address Address::local(std::string_view name) {
  Address address;
  auto* unix_address = reinterpret_cast<sockaddr_un*>(&address.storage);
  unix_address->sun_family = AF_UNIX;
  const size_t copied = name.copy(unix_address->sun_path + 1, sizeof(unix_address->sun_path) - 1);
  address.length = offsetof(sockaddr_un, sun_path) + 1 + copied;
  return address;
}

Address Address::of(const Descriptor& socket) {
  Address address;
  getsockname(socket.get(), address.raw(), &address.length);
  return address;
}

std::vector<Address> Address::resolve(const std::string& host, int port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &list) != 0) return {};
  std::vector<Address> addresses;
  for (const addrinfo* item = list; item != nullptr; item = item->ai_next) {
    addresses.push_back(copy_of(item->ai_addr));
  }
  freeaddrinfo(list);
  put_ipv4_first(addresses);
  return addresses;
}

std::optional<Address> Address::of_interface(const std::string& name) {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return std::nullopt;
  std::vector<Address> addresses;
  for (const ifaddrs* item = list; item != nullptr; item = item->ifa_next) {
    const int family = item->ifa_addr ? item->ifa_addr->sa_family : AF_UNSPEC;
    if (name == item->ifa_name && (family == AF_INET || family == AF_INET6)) {
      addresses.push_back(copy_of(item->ifa_addr));
    }
  }
  freeifaddrs(list);
  put_ipv4_first(addresses);
  return addresses.empty() ? std::nullopt : std::optional(addresses.front());
}

std::optional<Address> Address::route_source() const {
  // Connecting a datagram socket consults the routing table, and sends nothing.
  const Descriptor probe = open_socket(*this, SOCK_DGRAM);
  if (!probe || connect(probe.get(), raw(), length) != 0) return std::nullopt;
  return of(probe);
}

bool Address::is_loopback() const {
  const std::string host = numeric_host();
  return host.starts_with("127.") || host == "::1";
}

std::string Address::numeric_host() const {
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(raw(), length, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return host.data();
}

int Address::port() const {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  in_port_t port = 0;
  std::memcpy(&port, reinterpret_cast<const char*>(raw()) + offsetof(sockaddr_in, sin_port),
              sizeof(port));
  return ntohs(port);
}

Descriptor listen_on(const Address& address) {
  Descriptor listener = open_socket(address);
  if (!listener) return {};
  set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  if (bind(listener.get(), address.raw(), address.length) != 0) return {};
  if (listen(listener.get(), SOMAXCONN) != 0) return {};
  return listener;
}

Descriptor accept_from(const Descriptor& listener) {
  return Descriptor(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

Descriptor connect_to(const Address& address, const Deadline& deadline) {
  Descriptor socket = open_socket(address);
  if (!socket) return {};
  if (connect(socket.get(), address.raw(), address.length) == 0) return socket;
  if (errno != EINPROGRESS) return {};
  int error = ETIMEDOUT;
  socklen_t length = sizeof(error);
  if (wait_for(socket, POLLOUT, deadline)) {
    getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &length);
  }
  errno = error;
  return error == 0 ? std::move(socket) : Descriptor();
}

bool wait_for(const Descriptor& socket, short events, const Deadline& deadline) {
  pollfd watched{.fd = socket.get(), .events = events};
  while (poll(&watched, 1, kWaitSlice.count()) <= 0) {
    if (!deadline.lasts()) return false;
  }
  return true;
}

void close_when_silent(const Descriptor& socket, Duration limit) {
  // The kernel's probes are whole seconds apart, and it takes an int of milliseconds.
  const int ms = std::clamp<Duration>(limit, std::chrono::seconds(2), std::chrono::days(1)).count();
  const int seconds_between_probes = std::clamp(ms / 10'000, 1, 10);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, seconds_between_probes);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, seconds_between_probes);
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, ms);
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
}

bool awaits_acknowledgement(const Descriptor& socket) {
  tcp_info info{};
  socklen_t length = sizeof(info);
  int queued = 0;
  return getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &length) == 0 &&
         ioctl(socket.get(), TIOCOUTQ, &queued) == 0 && queued > 0;
}

bool is_same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

}  // namespace dist_c10d
