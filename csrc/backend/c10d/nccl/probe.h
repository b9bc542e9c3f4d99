// Questions for the GPU's driver.
#pragma once

#include <string>

namespace dist_c10d {

/// Why no GPU can be used, or an empty string. It asks NVML, since any question to CUDA initialises
/// that, which then fails in every child that is forked.
std::string probe_gpus();

/// If CUDA was initialised too early to see that kernels should be loaded at once.
void warn_if_kernels_load_lazily();

}  // namespace dist_c10d
