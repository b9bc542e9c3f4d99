#include "transport/ucx/worker.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <ucs/config/global_opts.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <thread>

namespace dist_c10d {
namespace {

void require(ucs_status_t status, const std::string& what) {
  if (status != UCS_OK) throw std::runtime_error(what + ": " + ucs_status_string(status));
}

std::string interface_with(const std::string& host) {
  ifaddrs* first = nullptr;
  getifaddrs(&first);
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> list(first, freeifaddrs);
  for (const ifaddrs* item = first; item != nullptr; item = item->ifa_next) {
    std::array<char, NI_MAXHOST> numeric{};
    if (item->ifa_addr == nullptr) continue;
    getnameinfo(item->ifa_addr, sizeof(sockaddr_storage), numeric.data(), numeric.size(), nullptr,
                0, NI_NUMERICHOST);
    if (host == numeric.data()) return item->ifa_name;
  }
  throw std::runtime_error("cannot find the interface of " + host);
}

/// As in UCX_NET_DEVICES.
std::string devices_of(const std::string& interface) {
  std::string devices = interface;
  std::error_code has_none;
  const auto folder = "/sys/class/net/" + interface + "/device/infiniband";
  for (const auto& device : std::filesystem::directory_iterator(folder, has_none)) {
    for (const auto& port :
         std::filesystem::directory_iterator(device.path() / "ports", has_none)) {
      devices += "," + device.path().filename().string() + ":" + port.path().filename().string();
    }
  }
  return devices;
}

/// UCX ends the process if it cannot start its thread, so this throws first.
void require_a_thread() {
  pid_t id = 0;
  std::thread([&] { id = gettid(); }).join();
  // It counts against the limit until the kernel has reaped it.
  while (tgkill(getpid(), id, 0) == 0) std::this_thread::yield();
}

bool is_set_by_user(const std::string& name) { return std::getenv(("UCX_" + name).c_str()); }

auto configure(const std::string& devices) {
  // UCX logs to the standard output, also what it reports to us.
  if (!is_set_by_user("LOG_LEVEL")) ucs_global_opts_set_value("LOG_LEVEL", "fatal");
  ucp_config_t* config = nullptr;
  require(ucp_config_read(nullptr, nullptr, &config), "reading UCX's settings");
  const auto prefer = [&](const std::string& name, const std::string& value) {
    if (!is_set_by_user(name)) ucp_config_modify(config, name.c_str(), value.c_str());
  };
  prefer("NET_DEVICES", devices);
  prefer("TLS", "tcp,ib");
  // The group's watch finds the dead, and this would take a descriptor in every group.
  prefer("KEEPALIVE_INTERVAL", "inf");
  const auto prefer_for_tcp = [&](const std::string& name, const std::string& value) {
    if (!is_set_by_user("TCP_" + name)) prefer(name, value);  // As older versions spell it.
    prefer("TCP_" + name, value);
  };
  // With its own 8 KiB, TCP moves a fraction of what it can.
  prefer_for_tcp("TX_SEG_SIZE", "260k");
  prefer_for_tcp("RX_SEG_SIZE", "260k");
  // A blocking connect cannot be ended, and one that is refused fails an assertion in UCX 1.13.
  prefer_for_tcp("CONN_NB", "y");
  // No zero-copy sends: if a connection breaks, UCX 1.13 completes one twice and aborts.
  prefer_for_tcp("MAX_IOV", "0");
  return std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)>(config, ucp_config_release);
}

}  // namespace

Worker::Worker(const std::string& host) {
  const std::string devices = devices_of(interface_with(host));
  require_a_thread();
  const ucp_params_t features{.field_mask = UCP_PARAM_FIELD_FEATURES,
                              .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
  ucp_context_h context = nullptr;
  require(ucp_init(&features, configure(devices).get(), &context), "starting UCX on " + devices);
  context_.reset(context);

  const ucp_worker_params_t threads{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                    .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  ucp_worker_h worker = nullptr;
  require(ucp_worker_create(context, &threads, &worker), "making a UCX worker");
  worker_.reset(worker);
  require(ucp_worker_get_efd(worker, &descriptor_), "getting UCX's event descriptor");
}

std::string Worker::address() const {
  ucp_address_t* address = nullptr;
  size_t size = 0;
  require(ucp_worker_get_address(get(), &address, &size), "getting UCX's address");
  std::string bytes(reinterpret_cast<const char*>(address), size);
  ucp_worker_release_address(get(), address);
  return bytes;
}

}  // namespace dist_c10d
