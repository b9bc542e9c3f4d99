#include "backend/c10d/nccl/probe.h"

#include <c10/util/Exception.h>
#include <c10/util/env.h>
#include <dlfcn.h>

#include <cstdlib>

namespace dist_c10d {
namespace {

/// Whether the driver's `library` has the function, and that succeeds.
template <class... Arguments>
bool ask(const char* library, const char* function, Arguments... arguments) {
  void* handle = dlopen(library, RTLD_LAZY);
  void* address = handle ? dlsym(handle, function) : nullptr;
  return address && reinterpret_cast<int (*)(Arguments...)>(address)(arguments...) == 0;
}

}  // namespace

std::string probe_gpus() {
  constexpr const char* kNvml = "libnvidia-ml.so.1";
  if (!ask(kNvml, "nvmlInit_v2")) return "no GPU is usable (NVIDIA's driver does not answer)";
  unsigned count = 0;
  ask(kNvml, "nvmlDeviceGetCount_v2", &count);
  ask(kNvml, "nvmlShutdown");
  if (count == 0) return "no GPU is usable (NVIDIA's driver knows of none)";

  // CUDA shows the GPUs that are listed before the first bad index or UUID.
  const std::string visible = c10::utils::get_env("CUDA_VISIBLE_DEVICES").value_or("0");
  char* end = nullptr;
  const unsigned long first = std::strtoul(visible.c_str(), &end, 10);
  const bool is_uuid = visible.starts_with("GPU-") || visible.starts_with("MIG-");
  if (is_uuid || (end != visible.c_str() && first < count)) return "";
  return "no GPU is usable (CUDA_VISIBLE_DEVICES hides them all)";
}

void warn_if_kernels_load_lazily() {
  constexpr int kLazy = 2;
  int mode = 0;
  if (c10::utils::get_env("CUDA_MODULE_LOADING") == "EAGER" &&
      ask("libcuda.so.1", "cuModuleGetLoadingMode", &mode) && mode == kLazy) {
    TORCH_WARN_ONCE(
        "dist_c10d: CUDA was initialised before this library was loaded, and so loads each kernel "
        "at its first use. That waits for pending receives, and can block the send that they "
        "need. Load dist_c10d first, or start the program with CUDA_MODULE_LOADING=EAGER");
  }
}

}  // namespace dist_c10d
