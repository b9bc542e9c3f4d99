#include "store/interfaces.h"

#include <net/if.h>

#include <memory>

#include "base/process.h"
#include "base/text.h"

namespace dist_c10d {
namespace {

constexpr const char* kInterfaceVariable = "GLOO_SOCKET_IFNAME";

std::optional<Address> address_of_first(const std::string& names) {
  return Address::of_interface(std::string(trim(split(names, ',').front())));
}

std::optional<std::string> address_of_only_interface() {
  const std::unique_ptr<struct if_nameindex, decltype(&if_freenameindex)> all(if_nameindex(),
                                                                              if_freenameindex);
  std::vector<std::string> found;
  for (const auto* item = all.get(); item != nullptr && item->if_name != nullptr; ++item) {
    const auto address = Address::of_interface(item->if_name);
    // Any interface that is up has a link-local address.
    if (address && !address->is_loopback() && !address->numeric_host().starts_with("fe80:"))
      found.push_back(address->numeric_host());
  }
  return found.size() == 1 ? std::optional(found.front()) : std::nullopt;
}

}  // namespace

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

}  // namespace dist_c10d
