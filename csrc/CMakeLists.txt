add_custom_target(product)
add_subdirectory(dist_c10d/backend/nccl)
add_subdirectory(dist_c10d/backend/mpi)

add_library(dist_c10d_includes INTERFACE)
target_include_directories(dist_c10d_includes INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(dist_c10d_includes INTERFACE dist_c10d::torch Threads::Threads ${CMAKE_DL_LIBS})

# The parts that need no tensor, and so compile in a second or two.
add_library(dist_c10d_plumbing OBJECT
  dist_c10d/backend/cpu/engine.cpp
  dist_c10d/backend/cpu/mailbox.cpp
  dist_c10d/backend/cpu/reduce.cpp
  dist_c10d/backend/header.cpp
  dist_c10d/backend/shm/connect.cpp
  dist_c10d/backend/shm/segment.cpp
  dist_c10d/backend/shm/shm_transport.cpp
  dist_c10d/backend/shm/uncached_copy.cpp
  dist_c10d/base/background.cpp
  dist_c10d/base/descriptor.cpp
  dist_c10d/base/errors.cpp
  dist_c10d/base/process.cpp
  dist_c10d/base/socket.cpp
  dist_c10d/base/text.cpp
  dist_c10d/base/types.cpp
  dist_c10d/base/waiting.cpp
  dist_c10d/monitor/deadlines.cpp
  dist_c10d/monitor/launches.cpp
  dist_c10d/monitor/monitor.cpp
  dist_c10d/monitor/notice.cpp
  dist_c10d/monitor/watch.cpp
  dist_c10d/rendezvous/launcher.cpp
  dist_c10d/rendezvous/link.cpp
  dist_c10d/rendezvous/mesh.cpp
  dist_c10d/rendezvous/roster.cpp
  dist_c10d/rendezvous/url.cpp
  dist_c10d/store/connection.cpp
  dist_c10d/store/key_file.cpp
  dist_c10d/trace/trace_file.cpp)
target_link_libraries(dist_c10d_plumbing PUBLIC dist_c10d_includes)

add_library(dist_c10d_core OBJECT
  dist_c10d/backend/adapter/adapter.cpp
  dist_c10d/backend/adapter/communicator.cpp
  dist_c10d/backend/adapter/communicators.cpp
  dist_c10d/backend/adapter/foreign_errors.cpp
  dist_c10d/backend/adapter/operands.cpp
  dist_c10d/backend/adapter/translate.cpp
  dist_c10d/backend/connect.cpp
  dist_c10d/backend/gloo/gloo_transport.cpp
  dist_c10d/backend/gloo/stock_gloo.cpp
  dist_c10d/backend/nccl/connect.cpp
  dist_c10d/backend/plugins.cpp
  dist_c10d/backend/registry.cpp
  dist_c10d/backend/streams.cpp
  dist_c10d/collectives/call.cpp
  dist_c10d/collectives/classic.cpp
  dist_c10d/collectives/coalesced.cpp
  dist_c10d/collectives/functional.cpp
  dist_c10d/collectives/in_place.cpp
  dist_c10d/collectives/messages.cpp
  dist_c10d/collectives/multi_tensor.cpp
  dist_c10d/collectives/out_of_place.cpp
  dist_c10d/collectives/overlap.cpp
  dist_c10d/collectives/packing.cpp
  dist_c10d/collectives/share.cpp
  dist_c10d/collectives/sparse.cpp
  dist_c10d/collectives/stage.cpp
  dist_c10d/collectives/training.cpp
  dist_c10d/frontend/frontend.cpp
  dist_c10d/frontend/init.cpp
  dist_c10d/frontend/lifetime.cpp
  dist_c10d/frontend/merge.cpp
  dist_c10d/frontend/pickled_state.cpp
  dist_c10d/frontend/process_group.cpp
  dist_c10d/frontend/run_local.cpp
  dist_c10d/frontend/subgroup.cpp
  dist_c10d/group/collective_runs.cpp
  dist_c10d/group/device_runs.cpp
  dist_c10d/group/group.cpp
  dist_c10d/group/host_call.cpp
  dist_c10d/group/launch_tracker.cpp
  dist_c10d/group/launched_call.cpp
  dist_c10d/group/message_runs.cpp
  dist_c10d/group/work.cpp
  dist_c10d/interop/adopt.cpp
  dist_c10d/interop/c10d_registry.cpp
  dist_c10d/interop/torch_backend.cpp
  dist_c10d/interop/torch_work.cpp
  dist_c10d/store/c10d_store.cpp
  dist_c10d/store/file_store.cpp
  dist_c10d/store/open.cpp
  dist_c10d/store/store.cpp
  dist_c10d/trace/hooks.cpp)
target_link_libraries(dist_c10d_core PUBLIC dist_c10d_includes)
target_precompile_headers(dist_c10d_core PRIVATE <ATen/ATen.h> <torch/custom_class.h>)

set_property(SOURCE dist_c10d/base/types.cpp PROPERTY COMPILE_DEFINITIONS
             DIST_C10D_VERSION="${PROJECT_VERSION}" DIST_C10D_TORCH_VERSION="${DIST_C10D_TORCH_VERSION}")
set_property(SOURCE dist_c10d/backend/plugins.cpp PROPERTY COMPILE_DEFINITIONS
             DIST_C10D_NCCL_LEFT_OUT_BECAUSE="${NCCL_LEFT_OUT_BECAUSE}"
             DIST_C10D_MPI_LEFT_OUT_BECAUSE="${MPI_LEFT_OUT_BECAUSE}")

# The kernels' vectors never cross a file's boundary, so their calling convention does not matter.
set_property(SOURCE dist_c10d/backend/cpu/reduce.cpp PROPERTY COMPILE_OPTIONS -Wno-psabi)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(dist_c10d_plumbing PRIVATE
    dist_c10d/backend/cpu/kernel_avx2.cpp dist_c10d/backend/cpu/kernel_avx512.cpp)
  set_property(SOURCE dist_c10d/backend/cpu/kernel_avx2.cpp PROPERTY COMPILE_OPTIONS -mavx2 -mf16c)
  set_property(SOURCE dist_c10d/backend/cpu/kernel_avx512.cpp PROPERTY COMPILE_OPTIONS -mavx512bw)
  # Where it is not implemented, PREFETCHW does nothing.
  set_property(SOURCE dist_c10d/backend/shm/shm_transport.cpp PROPERTY COMPILE_OPTIONS -mprfchw)
endif()

# Stands in for the Gloo headers that ProcessGroupGloo.hpp includes, where libtorch lacks them.
if(NOT EXISTS ${DIST_C10D_TORCH_INCLUDE_DIR}/gloo/context.h)
  set(stand_ins ${CMAKE_CURRENT_BINARY_DIR}/gloo_stand_ins)
  foreach(header algorithm common/error context rendezvous/store transport/device)
    file(CONFIGURE OUTPUT ${stand_ins}/gloo/${header}.h
         CONTENT "#include \"dist_c10d/backend/gloo/declarations.h\"\n")
  endforeach()
  set_property(SOURCE dist_c10d/backend/gloo/stock_gloo.cpp PROPERTY INCLUDE_DIRECTORIES ${stand_ins})
endif()

# A small call passes through a dozen of these files in a fraction of a microsecond.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT DIST_C10D_SANITIZE)
  set(hot_path backend/cpu/engine backend/shm/shm_transport base/process collectives/call
      collectives/in_place collectives/stage frontend/frontend group/collective_runs)
  list(TRANSFORM hot_path REPLACE ".+" "dist_c10d/\\0.cpp")
  set_property(SOURCE ${hot_path} APPEND PROPERTY COMPILE_OPTIONS -flto -O3 -fno-plt -fno-tree-slp-vectorize)
  target_link_options(dist_c10d_core INTERFACE -flto=auto)
endif()
