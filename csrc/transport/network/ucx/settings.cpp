#include "transport/network/ucx/settings.h"

#include <dlfcn.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <ucp/api/ucp.h>
#include <ucs/config/global_opts.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <set>
#include <sstream>
#include <stdexcept>

namespace dist_c10d {
namespace {

namespace fs = std::filesystem;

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

/// As in UCX_NET_DEVICES. The store is often on a slow network for management, so the RDMA ports
/// count whichever interface they are behind.
std::string devices_with(const std::string& interface) {
  std::set<std::string> ports;
  std::error_code has_none;
  for (const auto& device : fs::directory_iterator("/sys/class/infiniband", has_none)) {
    for (const auto& port : fs::directory_iterator(device.path() / "ports", has_none)) {
      std::string state;
      std::getline(std::ifstream(port.path() / "state"), state);
      if (state.ends_with("ACTIVE"))
        ports.insert(device.path().filename().string() + ":" + port.path().filename().string());
    }
  }
  std::string devices = interface;
  for (const std::string& port : ports) devices += "," + port;
  return devices;
}

/// Where UCX looks for ucx.conf.
std::vector<fs::path> folders_of_site() {
  std::vector<fs::path> folders = {"/etc/ucx"};
  Dl_info library{};
  if (dladdr(reinterpret_cast<void*>(&ucs_global_opts_set_value), &library) != 0) {
    const fs::path etc = fs::path(library.dli_fname).parent_path() / "../etc";
    folders.insert(folders.end(), {etc, etc / "ucx"});
  }
  for (const char* variable : {"HOME", "UCX_CONFIG_DIR"}) {
    if (const char* folder = std::getenv(variable)) folders.emplace_back(folder);
  }
  folders.emplace_back(".");
  return folders;
}

/// UCX gives a setting's value, but does not say whether anybody chose it.
class Site {
 public:
  Site() {
    for (const fs::path& folder : folders_of_site()) {
      std::ifstream file(folder / "ucx.conf");
      for (std::string line; std::getline(file, line);) {
        const size_t start = line.find("UCX_");
        if (start == line.npos || line.find_first_of("#;") < start) continue;
        files_[line.substr(start, line.find_first_of("=: \t", start) - start)] =
            folder / "ucx.conf";
      }
    }
  }

  /// Where it is set, or an empty string.
  std::string source_of(const std::string& name) const {
    if (std::getenv(("UCX_" + name).c_str()) != nullptr) return "the environment";
    if (const auto found = files_.find("UCX_" + name); found != files_.end()) return found->second;
    // A name with no prefix applies to every transport.
    return name.starts_with(kTcpPrefix) ? source_of(name.substr(kTcpPrefix.size())) : "";
  }

 private:
  std::map<std::string, std::string> files_;
};

/// If a connection breaks in the middle of a zero-copy send, UCX completes the send twice. That
/// ends the process if UCX was built with its assertions, as 1.13 is in Debian and conda-forge.
/// No call says how it was built, but the assertion's text is in the library.
bool aborts_on_broken_zero_copy() {
  static const bool has_assertion = [] {
    Dl_info library{};
    if (dladdr(dlsym(RTLD_DEFAULT, "uct_md_open"), &library) == 0) return true;
    std::ostringstream bytes;
    bytes << std::ifstream(library.dli_fname).rdbuf();
    return bytes.view().empty() || bytes.view().find("comp->count > 0") != std::string_view::npos;
  }();
  return has_assertion;
}

}  // namespace

std::vector<Setting> choose_settings(const std::string& host) {
  const Site site;
  std::vector<Setting> settings;
  const auto prefer = [&](std::string_view name, const std::string& value) {
    settings.push_back({std::string(name), value, site.source_of(std::string(name))});
  };
  // UCX logs to the standard output, also what it reports to us.
  prefer(kLogLevel, "fatal");
  prefer("NET_DEVICES", devices_with(interface_with(host)));
  prefer("TLS", "tcp,ib");
  // The group's watch finds the dead, by the group's timeout. UCP's keepalive would take a
  // descriptor in every group, and TCP's would end a connection after half a minute of silence.
  prefer("KEEPALIVE_INTERVAL", "inf");
  prefer("TCP_KEEPIDLE", "inf");
  // A blocking connect cannot be ended, and one that is refused fails an assertion in UCX 1.13.
  prefer("TCP_CONN_NB", "y");
  if (aborts_on_broken_zero_copy()) prefer("TCP_MAX_IOV", "0");
  // With its own 8 KiB, TCP moves a fraction of what it can. The two must fit each other, so a
  // site that sets one has a say in both.
  std::string segments = site.source_of("TCP_TX_SEG_SIZE");
  if (segments.empty()) segments = site.source_of("TCP_RX_SEG_SIZE");
  for (const char* name : {"TCP_TX_SEG_SIZE", "TCP_RX_SEG_SIZE"})
    settings.push_back({name, "260k", segments});
  return settings;
}

std::string describe_settings(const std::string& host) {
  std::ostringstream text;
  text << "UCX " << ucp_get_version_string() << ":\n";
  for (const auto& [name, value, overridden_by] : choose_settings(host)) {
    text << "  UCX_" << name
         << (overridden_by.empty() ? "=" + value : " is left to " + overridden_by) << '\n';
  }
  return text.str();
}

}  // namespace dist_c10d
