#include "transport/network/ucx/worker.h"

#include <ucs/config/global_opts.h>
#include <unistd.h>

#include <csignal>
#include <stdexcept>
#include <thread>

#include "transport/network/ucx/settings.h"

namespace dist_c10d {
namespace {

void require(ucs_status_t status, const std::string& what) {
  if (status != UCS_OK) throw std::runtime_error(what + ": " + ucs_status_string(status));
}

/// UCX ends the process if it cannot start its thread, so this throws first.
void require_a_thread() {
  pid_t id = 0;
  std::thread([&] { id = gettid(); }).join();
  // It counts against the limit until the kernel has reaped it.
  while (tgkill(getpid(), id, 0) == 0) std::this_thread::yield();
}

auto configure(const std::vector<Setting>& settings) {
  ucp_config_t* config = nullptr;
  require(ucp_config_read(nullptr, nullptr, &config), "reading UCX's settings");
  for (const auto& [name, value, overridden_by] : settings) {
    if (!overridden_by.empty() || name == kLogLevel) continue;
    ucp_config_modify(config, name.c_str(), value.c_str());
    // Older versions know a transport's settings only without its prefix.
    if (name.starts_with(kTcpPrefix))
      ucp_config_modify(config, name.substr(kTcpPrefix.size()).c_str(), value.c_str());
  }
  return std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)>(config, ucp_config_release);
}

}  // namespace

Worker::Worker(const std::string& host) {
  const std::vector<Setting> settings = choose_settings(host);
  for (const auto& [name, value, overridden_by] : settings) {
    if (name == kLogLevel && overridden_by.empty())
      ucs_global_opts_set_value(name.c_str(), value.c_str());
  }
  require_a_thread();
  const ucp_params_t features{.field_mask = UCP_PARAM_FIELD_FEATURES,
                              .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
  ucp_context_h context = nullptr;
  require(ucp_init(&features, configure(settings).get(), &context), "starting UCX at " + host);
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
