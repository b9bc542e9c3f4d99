#include "backend/plugins.h"

#include <dlfcn.h>

#include <filesystem>

#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

void* load_plugin(const char* backend, std::string_view left_out_because) {
  if (!left_out_because.empty()) {
    throw Unavailable("this build of dist_c10d has no ", backend, ": ", left_out_because);
  }
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&load_plugin), &self);
  const auto path = std::filesystem::path(self.dli_fname)
                        .replace_filename(c10::str("libdist_c10d_", backend, ".so"));
  // Open MPI's own plugins look its symbols up globally.
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  if (library == nullptr) throw Unavailable("cannot load ", backend, ": ", dlerror());
  return library;
}

}  // namespace

const NcclPlugin& nccl_plugin() {
  void* library = load_plugin("nccl", DIST_C10D_NCCL_LEFT_OUT_BECAUSE);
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

void load_mpi_plugin() { load_plugin("mpi", DIST_C10D_MPI_LEFT_OUT_BECAUSE); }

}  // namespace dist_c10d
