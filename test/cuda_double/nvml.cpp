// NVML counts the GPUs without initialising CUDA. It is opened by name, so it is a library apart.
#include "cuda/device_count.h"

// NOLINTBEGIN(readability-identifier-naming): NVML's names.
extern "C" {

int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = cuda_double::device_count();
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
