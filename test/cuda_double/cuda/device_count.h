#pragma once

#include <cstdlib>
#include <string>

namespace cuda_double {

inline constexpr int kDevices = 8;

inline int device_count() {
  const char* wanted = std::getenv("CUDA_DOUBLE_DEVICES");
  return wanted ? std::stoi(wanted) : kDevices;
}

}  // namespace cuda_double
