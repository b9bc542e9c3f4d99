#include "backend/plugins.h"

#include <dlfcn.h>

#include "base/process.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {

const NcclPlugin& nccl_plugin() {
  void* library = load_plugin("nccl", DIST_C10D_NCCL_LEFT_OUT_BECAUSE, RTLD_GLOBAL);
  const auto& plugin = *static_cast<const NcclPlugin*>(dlsym(library, kNcclPluginSymbol));
  if (const std::string reason = plugin.probe(); !reason.empty()) {
    throw Unavailable("nccl cannot run: ", reason);
  }
  return plugin;
}

const NcclPlugin* find_nccl_plugin() {
  static const NcclPlugin* const plugin = []() -> const NcclPlugin* {
    try {
      return &nccl_plugin();
    } catch (const Unavailable&) {
      return nullptr;
    }
  }();
  return plugin;
}

// Open MPI's own plugins look its symbols up globally.
void load_mpi_plugin() { load_plugin("mpi", DIST_C10D_MPI_LEFT_OUT_BECAUSE, RTLD_GLOBAL); }

}  // namespace dist_c10d
