add_custom_target(product)
add_subdirectory(backend/c10d/nccl)
add_subdirectory(backend/c10d/mpi)
add_subdirectory(transport/network/ucx)

add_library(dist_c10d_includes INTERFACE)
target_include_directories(dist_c10d_includes INTERFACE include)
target_link_libraries(dist_c10d_includes INTERFACE dist_c10d::torch Threads::Threads ${CMAKE_DL_LIBS})

# Every source here, but the kernels and those of the libraries that are loaded on demand.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
     */*.cpp */*/*.cpp transport/network/gloo/*.cpp)
list(FILTER sources EXCLUDE REGEX "^backend/cpu/(kernel_|reduce)")
list(APPEND sources backend/c10d/nccl/connect.cpp transport/network/ucx/connect.cpp)

# The parts that need no tensor, and so none of libtorch's large headers.
set(plumbing base/ membership/ backend/cpu/ backend/header group/callback_queue group/progress
    group/trace_file store/file_store store/signed_store store/store transport/shm/
    "transport/network/[a-z_]+.cpp" transport/network/ucx/)
list(JOIN plumbing "|" is_plumbing)
set(plumbing ${sources})
list(FILTER plumbing INCLUDE REGEX "^(${is_plumbing})")
list(REMOVE_ITEM sources ${plumbing})

# A small call passes through a dozen of these files in a fraction of a microsecond. In them,
# `gnu::flatten` makes one function of a stretch of its path, and `gnu::noinline` keeps the rest out.
set(hot_path backend/cpu/executor backend/cpu/mailbox backend/cpu/outbox backend/cpu/plan
    backend/cpu/plan_flat base/block_pool base/process calls/call calls/call_spec calls/exchange calls/functional
    calls/functional_call calls/in_place calls/messages calls/overlap calls/stage frontend/frontend
    frontend/transports group/cpu_runs group/group group/progress transport/shm/exchanges transport/shm/messages)
list(TRANSFORM hot_path APPEND .cpp)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT DIST_C10D_SANITIZE)
  set(hot_options -flto -O3 -fno-plt -fno-tree-slp-vectorize)
endif()

# Most of a file's time goes to its headers and their templates, so the layers that use the same
# ones are compiled as one file, and the hot path as another. CMake leaves out a file that has
# options of its own.
function(unit_of source result)
  if(source MATCHES "^(ops|serving)/")
    set(${result} files PARENT_SCOPE)
  elseif(source MATCHES "^(calls|bindings|interop)/")
    set(${result} calls PARENT_SCOPE)
  else()
    set(${result} groups PARENT_SCOPE)
  endif()
endfunction()

function(add_layers target hot_options)
  add_library(${target} OBJECT)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_include_directories(${target} PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${target} PUBLIC dist_c10d_includes PRIVATE nlohmann_json::nlohmann_json)
  foreach(source IN LISTS ARGN)
    if(source IN_LIST hot_path)
      string(APPEND includes "#include \"${source}\"\n")
    else()
      unit_of(${source} unit)
      set_property(SOURCE ${source} PROPERTY UNITY_GROUP ${unit})
      target_sources(${target} PRIVATE ${source})
    endif()
  endforeach()
  set(hot_file ${CMAKE_CURRENT_BINARY_DIR}/Unity/${target}_hot_path.cpp)
  file(CONFIGURE OUTPUT ${hot_file} CONTENT "${includes}")
  set_property(SOURCE ${hot_file} PROPERTY COMPILE_OPTIONS ${hot_options})
  target_sources(${target} PRIVATE ${hot_file})
endfunction()

# It needs no headers, so the name that has a version will do.
find_library(DIST_C10D_CRYPTO NAMES crypto libcrypto.so.4 libcrypto.so.3 libcrypto.so.1.1
             HINTS ${DIST_C10D_TORCH_LIBRARY_DIR} NAMES_PER_DIR REQUIRED)

function(add_plumbing target hot_options)
  add_layers(${target} "${hot_options}" ${plumbing})
  target_link_libraries(${target} PUBLIC ${DIST_C10D_CRYPTO} PRIVATE torch_fmt)
  target_compile_definitions(${target} PRIVATE DIST_C10D_VERSION="${PROJECT_VERSION}"
                             DIST_C10D_TORCH_VERSION="${DIST_C10D_TORCH_VERSION}"
                             DIST_C10D_UCX_LEFT_OUT_BECAUSE="${UCX_LEFT_OUT_BECAUSE}")
endfunction()

add_plumbing(dist_c10d_plumbing "${hot_options}")
if(DIST_C10D_DEVELOPER)
  # The tests build this one with ThreadSanitizer.
  add_plumbing(instrumented_plumbing "")
  set_target_properties(instrumented_plumbing PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

add_layers(dist_c10d_tensors "${hot_options}" ${sources})
target_precompile_headers(dist_c10d_tensors PRIVATE <ATen/ATen.h> <torch/custom_class.h>)
# Only here, since an older CMake shares no headers of a target that it has yet to see.
foreach(plugin dist_c10d_nccl dist_c10d_mpi)
  if(TARGET ${plugin})
    share_torch_headers(${plugin})
  endif()
endforeach()
if(hot_options)
  target_link_options(dist_c10d_tensors INTERFACE -flto=auto)
endif()
set_property(SOURCE backend/plugins.cpp PROPERTY COMPILE_DEFINITIONS
             DIST_C10D_NCCL_LEFT_OUT_BECAUSE="${NCCL_LEFT_OUT_BECAUSE}"
             DIST_C10D_MPI_LEFT_OUT_BECAUSE="${MPI_LEFT_OUT_BECAUSE}")

add_library(dist_c10d_kernels OBJECT backend/cpu/reduce.cpp)
target_include_directories(dist_c10d_kernels PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(dist_c10d_kernels PRIVATE dist_c10d_includes)
# The kernels' vectors never cross a file's boundary, so their calling convention does not matter.
set_property(SOURCE backend/cpu/reduce.cpp PROPERTY COMPILE_OPTIONS -Wno-psabi
             $<$<NOT:$<BOOL:${DIST_C10D_SANITIZE}>>:-O3>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(dist_c10d_kernels PRIVATE backend/cpu/kernel_avx2.cpp backend/cpu/kernel_avx512.cpp)
  set_property(SOURCE backend/cpu/kernel_avx2.cpp PROPERTY COMPILE_OPTIONS -mavx2 -mf16c)
  set_property(SOURCE backend/cpu/kernel_avx512.cpp PROPERTY COMPILE_OPTIONS -mavx512bw)
endif()

# Everything but TorchScript.
add_library(dist_c10d_core SHARED)
add_library(dist_c10d::core ALIAS dist_c10d_core)
target_link_libraries(dist_c10d_core PUBLIC dist_c10d_includes
                      PRIVATE dist_c10d_kernels dist_c10d_plumbing dist_c10d_tensors)
target_link_options(dist_c10d_core PRIVATE ${DIST_C10D_LIBRARY_LINK_OPTIONS})
add_dependencies(product dist_c10d_core)
install(TARGETS dist_c10d_core DESTINATION lib)

# Stands in for the Gloo headers that ProcessGroupGloo.hpp includes, where libtorch lacks them.
if(NOT EXISTS ${DIST_C10D_TORCH_INCLUDE_DIR}/gloo/context.h)
  set(stand_ins ${CMAKE_CURRENT_BINARY_DIR}/gloo_stand_ins)
  foreach(header algorithm common/error context rendezvous/store transport/device)
    file(CONFIGURE OUTPUT ${stand_ins}/gloo/${header}.h
         CONTENT "#include \"transport/network/gloo/declarations.h\"\n")
  endforeach()
  set_property(SOURCE transport/network/gloo/stock_gloo.cpp PROPERTY INCLUDE_DIRECTORIES ${stand_ins})
endif()
