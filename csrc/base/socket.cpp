#include "base/socket.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <map>

#include "base/process.h"
#include "base/text.h"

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

bool is_ipv4(const Address& address) { return address.storage.ss_family == AF_INET; }

/// One address for each interface that has any, by its name. IPv4 is preferred.
std::map<std::string, Address> interface_addresses() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return {};
  std::map<std::string, Address> addresses;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* item = list; item != nullptr; item = item->ifa_next) {
      if (item->ifa_addr && item->ifa_addr->sa_family == family)
        addresses.emplace(item->ifa_name, copy_of(item->ifa_addr));
    }
  }
  freeifaddrs(list);
  return addresses;
}

constexpr const char* kInterfaceVariable = "GLOO_SOCKET_IFNAME";

std::optional<Address> address_of_first(const std::string& names) {
  const auto interfaces = interface_addresses();
  const auto found = interfaces.find(std::string(trim(split(names, ',').front())));
  return found == interfaces.end() ? std::nullopt : std::optional(found->second);
}

std::optional<std::string> address_of_only_interface() {
  std::vector<std::string> found;
  for (const auto& [name, address] : interface_addresses()) {
    // Any interface that is up has a link-local address.
    if (!address.is_loopback() && !address.numeric_host().starts_with("fe80:"))
      found.push_back(address.numeric_host());
  }
  return found.size() == 1 ? std::optional(found.front()) : std::nullopt;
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
  std::ranges::stable_partition(addresses, is_ipv4);
  return addresses;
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

void subscribe(const Descriptor& epoll, int fd, uint32_t events, uint64_t tag) {
  epoll_event event{.events = events | EPOLLET, .data = {.u64 = tag}};
  if (!epoll || fd < 0 ||
      (epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd, &event) != 0 && errno != EEXIST))
    throw Unavailable(system_error_text("cannot watch the group's members"));
}

void close_when_silent(const Descriptor& socket, Duration limit) {
  // The kernel takes an int of milliseconds.
  const int ms =
      std::clamp<Duration>(limit, timing::kShortestSilence, std::chrono::days(1)).count();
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

std::string why_not_a_host(const std::string& text) {
  constexpr size_t kLongestName = 254;
  const auto is_of_a_name = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '.' || c == '-' || c == '_';
  };
  if (text.empty()) return "it is empty";
  if (text.size() > kLongestName) return "it is too long";
  if (text.find_first_of(" \t\n,;") != text.npos) return "it lists several hosts";
  if (text.find("://") != text.npos) return "it is a URL";
  if (text.find(':') != text.npos) {
    in6_addr address{};
    const std::string without_zone = text.substr(0, text.find('%'));
    if (inet_pton(AF_INET6, without_zone.c_str(), &address) == 1) return "";
    return "only an IPv6 address has colons";
  }
  if (!std::ranges::all_of(lowercase(text), is_of_a_name))
    return "a name has only letters, digits, dots, hyphens and underscores";
  if (text.starts_with('.') || text.find("..") != text.npos) return "a part of it is empty";
  in_addr address{};
  if (text.find_first_not_of("0123456789.") == text.npos && inet_aton(text.c_str(), &address) == 0)
    return "its numbers make no IPv4 address";
  return "";
}

bool names_outward_interface() {
  const auto address = address_of_first(environment(kInterfaceVariable).value_or(""));
  return address && !address->is_loopback();
}

std::optional<std::string> outward_address(const std::vector<Address>& store) {
  if (const auto names = environment(kInterfaceVariable)) {
    if (const auto address = address_of_first(*names)) return address->numeric_host();
    throw StoreError(kInterfaceVariable, "=", printable(*names),
                     " names no interface with an address");
  }
  for (const Address& address : store) {
    const auto source = address.route_source();
    if (source && !source->is_loopback()) return source->numeric_host();
  }
  for (const Address& address : Address::resolve(host_name(), 0)) {
    if (!address.is_loopback()) return address.numeric_host();
  }
  return address_of_only_interface();
}

std::string require_outward_address(const std::vector<Address>& store) {
  if (const auto address = outward_address(store)) return *address;
  throw StoreError("it is not clear how other hosts reach ", host_name(), "; set ",
                   kInterfaceVariable);
}

}  // namespace dist_c10d
