#include "backend/plugins.h"

#include <dlfcn.h>

#include <cstdlib>

#include "base/process.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

/// By default CUDA loads a kernel at its first use, and waits then for all that are running. One of
/// those may be a receive whose peer awaits our next send. CUDA reads this as it is initialised.
[[gnu::constructor]] void have_cuda_load_kernels_at_once() {
  if (std::string_view(DIST_C10D_NCCL_LEFT_OUT_BECAUSE).empty())
    setenv("CUDA_MODULE_LOADING", "EAGER", /*overwrite=*/0);
}

}  // namespace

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

void load_mpi_plugin() { load_plugin("mpi", DIST_C10D_MPI_LEFT_OUT_BECAUSE, RTLD_LOCAL); }

}  // namespace dist_c10d
