# Preloaded, it takes the place of the CUDA runtime, NCCL and libtorch's kernels. See README.md.
if(NOT TARGET nccl_dependencies OR NOT DIST_C10D_CUDART MATCHES "\\.13$" OR DIST_C10D_SANITIZE)
  return()
endif()

add_library(nvml_double SHARED nvml.cpp)
target_include_directories(nvml_double PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
set_target_properties(nvml_double PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1
                      CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test)

add_library(cuda_double SHARED
  cuda/context.cpp
  cuda/devices.cpp
  cuda/graphs.cpp
  cuda/memory.cpp
  cuda/queue.cpp
  cuda/streams.cpp
  kernels.cpp
  nccl/arithmetic.cpp
  nccl/calls.cpp
  nccl/communicator.cpp
  nccl/lifetime.cpp
  nccl/segment.cpp)
target_include_directories(cuda_double PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
# libtorch's own kernels must be registered first, to be replaced.
target_link_libraries(cuda_double PRIVATE -Wl,--no-as-needed nccl_dependencies nvml_double)
target_compile_options(cuda_double PRIVATE -O1)
# libtorch opens the driver by this name, and so finds the double.
target_link_options(cuda_double PRIVATE LINKER:-soname,libcuda.so.1 LINKER:--no-undefined)
set_target_properties(cuda_double PROPERTIES NO_SONAME ON CXX_VISIBILITY_PRESET default
                      UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test)
