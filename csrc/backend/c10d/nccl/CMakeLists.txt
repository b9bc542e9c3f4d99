# Needs CUDA's headers and the nccl.h that libtorch was built with, but neither nvcc nor a GPU.
set(torch_lib ${DIST_C10D_TORCH_LIBRARY_DIR})
set(site ${torch_lib}/../..)
file(GLOB wheel_includes ${site}/nvidia/*/include)
file(GLOB wheel_libraries ${site}/nvidia/*/lib)
file(GLOB conda_includes ${torch_lib}/../targets/*/include)
set(toolkit_includes ${conda_includes} $ENV{CUDA_HOME}/include /usr/local/cuda/include)

# Options embeds ncclConfig_t, whose size changes with NCCL's version, so the toolkit's will not do.
find_path(DIST_C10D_NCCL_INCLUDE_DIR nccl.h NO_DEFAULT_PATH
          HINTS ${site}/nvidia/nccl/include ${DIST_C10D_TORCH_INCLUDE_DIR})
find_path(DIST_C10D_CUDA_INCLUDE_DIR cuda_runtime_api.h HINTS ${wheel_includes} ${toolkit_includes})
# The CUDA 13 wheels leave these headers to a package that torch does not need. Triton has them.
find_path(DIST_C10D_CUDA_CRT_DIR crt/host_defines.h
          HINTS ${wheel_includes} ${site}/triton/backends/nvidia/include ${toolkit_includes})
# cuda_fp16.h needs this one, which torch brings only from 2.16.
find_path(DIST_C10D_CCCL_DIR nv/target HINTS ${wheel_includes} ${toolkit_includes}
          PATH_SUFFIXES cccl)
# Like the headers, torch's own comes before a toolkit's, which may be of another major version.
find_library(DIST_C10D_CUDART NAMES libcudart.so.13 libcudart.so.12 cudart NAMES_PER_DIR
             HINTS ${wheel_libraries} ${torch_lib} $ENV{CUDA_HOME}/lib64 /usr/local/cuda/lib64)

if(NOT DIST_C10D_NCCL)
  set(missing "it was turned off with DIST_C10D_NCCL")
elseif(NOT EXISTS ${torch_lib}/libtorch_cuda.so)
  set(missing "this libtorch has no CUDA")
elseif(NOT DIST_C10D_NCCL_INCLUDE_DIR)
  set(missing "libtorch's nccl.h was not found (set DIST_C10D_NCCL_INCLUDE_DIR)")
elseif(NOT DIST_C10D_CUDA_INCLUDE_DIR OR NOT DIST_C10D_CUDA_CRT_DIR OR NOT DIST_C10D_CUDART)
  set(missing "CUDA's headers or runtime were not found (set CUDA_HOME)")
elseif(NOT DIST_C10D_CCCL_DIR)
  set(missing "CUDA's nv/target header was not found (pip install nvidia-cuda-cccl)")
endif()
if(missing)
  message(STATUS "dist_c10d: leaving NCCL out: ${missing}")
  set(NCCL_LEFT_OUT_BECAUSE "${missing}" PARENT_SCOPE)
  return()
endif()

add_library(nccl_dependencies INTERFACE)
target_compile_definitions(nccl_dependencies INTERFACE USE_C10D_NCCL)
target_include_directories(nccl_dependencies INTERFACE ${PROJECT_SOURCE_DIR}/csrc
                           ${PROJECT_SOURCE_DIR}/csrc/include)
target_include_directories(nccl_dependencies SYSTEM INTERFACE ${DIST_C10D_NCCL_INCLUDE_DIR}
                           ${DIST_C10D_CUDA_INCLUDE_DIR} ${wheel_includes} ${DIST_C10D_CUDA_CRT_DIR}
                           ${DIST_C10D_CCCL_DIR})
target_link_libraries(nccl_dependencies INTERFACE dist_c10d::torch ${torch_lib}/libtorch_cuda.so
                      ${torch_lib}/libc10_cuda.so ${DIST_C10D_CUDART})

set(c10d_headers ${DIST_C10D_TORCH_INCLUDE_DIR}/torch/csrc/distributed/c10d)
if(EXISTS ${c10d_headers}/ProcessGroupNCCL.hpp)
  set(backend original_backend.cpp)
  if(DIST_C10D_DEVELOPER AND EXISTS ${c10d_headers}/nccl2)
    # Never built: it gives the linter the file's flags.
    add_library(nccl2_for_linter OBJECT EXCLUDE_FROM_ALL nccl2_backend.cpp)
    target_link_libraries(nccl2_for_linter PRIVATE nccl_dependencies)
  endif()
else()
  set(backend nccl2_backend.cpp)
endif()

add_library(dist_c10d_nccl MODULE plugin.cpp probe.cpp ${backend})
target_link_libraries(dist_c10d_nccl PRIVATE nccl_dependencies ${CMAKE_DL_LIBS})
target_link_options(dist_c10d_nccl PRIVATE LINKER:--no-undefined)
set_target_properties(dist_c10d_nccl PROPERTIES UNITY_BUILD ON)
add_dependencies(product dist_c10d_nccl)
install(TARGETS dist_c10d_nccl DESTINATION lib)
