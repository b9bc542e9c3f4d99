#include "frontend/transports.h"

#include "backend/cpu/transport_backend.h"
#include "base/process.h"
#include "base/socket.h"
#include "base/text.h"
#include "dist_c10d/network.h"
#include "transport/network/gloo/connect.h"
#include "transport/network/ucx/connect.h"
#include "transport/shm/connect.h"

namespace dist_c10d {
namespace {

/// Best first. The last is part of libtorch.
constexpr NetworkEntry kNetworks[] = {
    {"ucx", probe_ucx, connect_ucx},
    {"gloo", [] { return std::string(); }, connect_gloo},
};

/// Why "auto" may not use it in this process, or an empty string.
std::string objection_to(const NetworkEntry& entry) {
  const auto forced = environment("DIST_C10D_NETWORK");
  if (!forced || lowercase(*forced) == entry.name) return entry.probe();
  return "DIST_C10D_NETWORK is " + quote(*forced);
}

class TransportChooser {
 public:
  TransportChooser(Bootstrap& bootstrap, const Deadline& deadline)
      : bootstrap_(bootstrap), deadline_(deadline) {}

  CpuConnection connect_named(const Transports& named) {
    if (named.network == nullptr && !is_one_host()) {
      bootstrap_.vote("", deadline_);  // Or one that is still connecting would take us for lost.
      throw Unavailable("shm needs all members on one host, in one network namespace");
    }
    if (named.has_shm) share_memory();
    return is_one_host() && named.has_shm ? connect_over_shm() : connect_over(*named.network);
  }

  CpuConnection connect_best() {
    try {
      share_memory();
      if (is_one_host()) return connect_over_shm();
    } catch (const Unavailable& error) {
      warn_of_fallback("shm", error);
      if (is_one_host()) return connect_over(std::span(kNetworks).back());
    }
    std::vector<std::string> reasons;
    for (const NetworkEntry& entry : kNetworks) {
      const std::string own = objection_to(entry);
      try {
        bootstrap_.require(own, "", deadline_);
        return connect_over(entry);
      } catch (const Unavailable& error) {
        // One that is missing or unwanted here too is no surprise.
        if (own.empty()) warn_of_fallback(entry.name, error);
        reasons.push_back(concat(entry.name, " (", error.detail(), ")"));
      }
    }
    throw Unavailable("the hosts cannot be joined by ", join(reasons, " or by "));
  }

 private:
  bool is_one_host() const { return host_.placement.hosts() == 1; }

  void share_memory() {
    if (!is_one_host() && host_.placement.hosts() == bootstrap_.size()) return;
    shm_ = connect_shm(bootstrap_, host_, /*count=*/is_one_host() ? 1 : 2, deadline_);
  }

  CpuConnection connect_over_shm() const { return {{.has_shm = true}, make_backend(shm_[0])}; }

  CpuConnection connect_over(const NetworkEntry& entry) {
    const Transports chosen{!shm_.empty(), &entry};
    const auto doorbell = chosen.has_shm ? std::shared_ptr<Doorbell>(shm_[0], &shm_[0]->doorbell())
                                         : std::make_shared<Doorbell>();
    survive_broken_pipes();
    auto network = entry.connect(bootstrap_, doorbell, deadline_);
    std::optional<NetworkTransport::SharedMemory> shared;
    if (chosen.has_shm) shared = {host_.placement, shm_[0], shm_[1]};
    network->open(bootstrap_.rank(), bootstrap_.size(), host_.polling, std::move(shared));
    return {chosen, make_backend(std::move(network))};
  }

  std::shared_ptr<CpuBackend> make_backend(std::shared_ptr<Transport> transport) const {
    return std::make_shared<TransportBackend>(std::move(transport), bootstrap_.roster().members(),
                                              bootstrap_.rank());
  }

  void warn_of_fallback(std::string_view from, const Unavailable& error) const {
    if (bootstrap_.rank() != 0) return;
    TORCH_WARN("dist_c10d: falling back from ", from, ": ", error.detail());
  }

  Bootstrap& bootstrap_;
  const Deadline& deadline_;
  const Host host_{bootstrap_.roster(), bootstrap_.rank()};
  std::vector<std::shared_ptr<Transport>> shm_;
};

}  // namespace

std::string Transports::name() const {
  return network ? concat(has_shm ? "shm+" : "", network->name) : "shm";
}

std::string Transports::probe() const {
  const std::string reason = has_shm ? probe_shm() : "";
  return reason.empty() && network ? network->probe() : reason;
}

std::vector<Transports> named_transports() {
  std::vector<Transports> named = {{.has_shm = true}};
  for (const NetworkEntry& entry : kNetworks) {
    for (const bool has_shm : {false, true}) named.push_back({has_shm, &entry});
  }
  return named;
}

CpuConnection connect_cpu(const std::optional<Transports>& named, Bootstrap& bootstrap,
                          const Deadline& deadline) {
  TransportChooser chooser(bootstrap, deadline);
  return named ? chooser.connect_named(*named) : chooser.connect_best();
}

std::string describe_network() {
  std::string passed_over;
  for (const NetworkEntry& entry : kNetworks) {
    const std::string objection = objection_to(entry);
    if (objection.empty()) {
      return concat(entry.name,
                    passed_over.empty() ? ", if it works on every member" : passed_over);
    }
    passed_over += concat("; not ", entry.name, ", since ", objection);
  }
  return "none" + passed_over;
}

std::string describe_ucx_settings() {
  return probe_ucx().empty() ? describe_ucx(outward_address({}).value_or("127.0.0.1")) : "";
}

}  // namespace dist_c10d
