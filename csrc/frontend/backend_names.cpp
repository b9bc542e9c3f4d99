#include "frontend/backend_names.h"

#include <algorithm>
#include <map>
#include <set>

#include "backend/plugins.h"
#include "base/mutex.h"
#include "base/text.h"
#include "dist_c10d/interop.h"
#include "dist_c10d/setup.h"

namespace dist_c10d {
namespace {

using Factories = std::map<std::string, std::shared_ptr<BackendFactory>>;

/// They survive a fork, and are never destroyed: one may belong to an interpreter that has gone.
Locked<Factories> lock_factories() {
  static const auto* const factories = new Synchronized<Factories>;
  return factories->lock();
}

Factories registered_factories() { return lock_factories().value; }

std::vector<std::string> known_names() {
  std::set<std::string> names = {"auto", "mpi", "nccl", "null"};
  for (const Transports& transports : named_transports()) names.insert(transports.name());
  for (const auto& [name, factory] : registered_factories()) names.insert(name);
  return {names.begin(), names.end()};
}

/// torch.distributed's "cpu:gloo,cuda:nccl", in any order and with either part left out.
std::string resolve_devices(const std::string& name) {
  std::map<std::string_view, std::string> by_device;
  for (const std::string_view part : split(name, ',')) {
    const auto words = split(part, ':');
    if (words.size() != 2 || !by_device.emplace(trim(words[0]), trim(words[1])).second) return name;
  }
  const std::string& cpu = by_device["cpu"];
  const std::string& cuda = by_device["cuda"];
  if (by_device.size() > 2 || cpu == "nccl" || (cpu + cuda).empty()) return name;
  if (cpu.empty()) return cuda;
  if (cuda.empty() || cuda == cpu || (cpu == "auto" && cuda == "nccl")) return cpu;
  return cuda == "nccl" ? with_nccl(cpu) : name;
}

}  // namespace

std::optional<BuiltIn> find_built_in(std::string_view name) {
  if (name == "auto") return BuiltIn{.has_cpu = true, .has_nccl = true};
  if (name == "nccl" || name == "null") return BuiltIn{.has_nccl = name == "nccl"};
  for (const Transports& transports : named_transports()) {
    const bool has_nccl = name == with_nccl(transports.name());
    if (has_nccl || name == transports.name())
      return BuiltIn{/*has_cpu=*/true, has_nccl, transports};
  }
  return std::nullopt;
}

std::string with_nccl(std::string_view transport) {
  return concat("cpu:", transport, ",cuda:nccl");
}

TorchGroup make_registered(const std::string& name, const c10::intrusive_ptr<c10d::Store>& store,
                           int rank, int size, Duration timeout) {
  try {
    return (*registered_factories().at(name))(store, rank, size, timeout);
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw Unavailable("the factory of ", quote(name), " failed: ", message_of(error));
  }
}

void register_backend(const std::string& name, BackendFactory factory) {
  const std::string canonical = lowercase(trim(name));
  if (canonical.empty() || !factory) throw InvalidArgument("a backend needs a name and a factory");
  if (find_built_in(canonical)) throw InvalidArgument(quote(name), " is a built-in backend");
  auto entry = std::make_shared<BackendFactory>(std::move(factory));
  lock_factories().value[canonical].swap(entry);  // The old one goes after the lock.
}

std::string canonical_backend(std::string_view name) {
  std::string canonical = lowercase(trim(name));
  if (canonical.empty()) canonical = "auto";
  const auto is_registered = [&] { return registered_factories().contains(canonical); };
  if (!is_registered()) canonical = resolve_devices(canonical);
  if (canonical == "nccl") {
    nccl_plugin();
  } else if (const auto named = find_built_in(canonical); named && named->transports) {
    if (const std::string reason = named->transports->probe(); !reason.empty())
      throw Unavailable(canonical, " cannot run: ", reason);
  } else if (canonical == "mpi" && !is_registered()) {
    load_mpi_plugin();
  }
  if (!find_built_in(canonical) && !is_registered()) {
    throw InvalidArgument("unknown backend ", quote(name), "; the backends are ",
                          join(known_names()));
  }
  return canonical;
}

std::map<std::string, std::string> probe_backends() {
  std::map<std::string, std::string> reasons;
  for (const std::string& name : known_names()) {
    try {
      reasons[canonical_backend(name)] = "";
    } catch (const Unavailable& error) {
      reasons[name] = error.detail();
    }
  }
  return reasons;
}

std::vector<std::string> available_backends() {
  std::vector<std::string> names;
  for (const auto& [name, reason] : probe_backends()) {
    if (reason.empty()) names.push_back(name);
  }
  return names;
}

}  // namespace dist_c10d
