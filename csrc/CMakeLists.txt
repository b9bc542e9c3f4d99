add_custom_target(product)
add_subdirectory(backend/c10d/nccl)
add_subdirectory(backend/c10d/mpi)
add_subdirectory(transport/ucx)

add_library(dist_c10d_includes INTERFACE)
target_include_directories(dist_c10d_includes INTERFACE include)
target_link_libraries(dist_c10d_includes INTERFACE dist_c10d::torch Threads::Threads ${CMAKE_DL_LIBS})

# The parts that need no tensor, and so compile in a second or two.
add_library(dist_c10d_plumbing OBJECT
  backend/cpu/chain.cpp
  backend/cpu/hosts_schedule.cpp
  backend/cpu/mailbox.cpp
  backend/cpu/reduce.cpp
  backend/cpu/relay.cpp
  backend/cpu/schedule.cpp
  backend/header.cpp
  base/background.cpp
  base/cores.cpp
  base/descriptor.cpp
  base/errors.cpp
  base/plugin.cpp
  base/process.cpp
  base/socket.cpp
  base/text.cpp
  base/types.cpp
  base/waiting.cpp
  group/progress.cpp
  group/trace_file.cpp
  membership/bootstrap.cpp
  membership/channel.cpp
  membership/deadlines.cpp
  membership/launcher.cpp
  membership/launches.cpp
  membership/link.cpp
  membership/linking.cpp
  membership/monitor.cpp
  membership/notice.cpp
  membership/overlay.cpp
  membership/roster.cpp
  membership/status.cpp
  membership/topology.cpp
  membership/url.cpp
  membership/watch.cpp
  store/connection.cpp
  store/forwarder.cpp
  store/interfaces.cpp
  store/last_job.cpp
  store/key_file.cpp
  store/rank_list.cpp
  transport/network/flat_transport.cpp
  transport/network/hosts_transport.cpp
  transport/network/network_transport.cpp
  transport/shm/connect.cpp
  transport/shm/loan.cpp
  transport/shm/messages.cpp
  transport/shm/segment.cpp
  transport/shm/steps.cpp
  transport/shm/uncached_copy.cpp
  transport/ucx/connect.cpp)
target_include_directories(dist_c10d_plumbing PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(dist_c10d_plumbing PUBLIC dist_c10d_includes PRIVATE torch_fmt)

add_library(dist_c10d_tensors OBJECT
  backend/c10d/adapter.cpp
  backend/c10d/blocking_backend.cpp
  backend/c10d/communicator.cpp
  backend/c10d/communicators.cpp
  backend/c10d/foreign_errors.cpp
  backend/c10d/nccl/connect.cpp
  backend/c10d/operands.cpp
  backend/c10d/translate.cpp
  backend/plugins.cpp
  backend/streams.cpp
  calls/call.cpp
  calls/classic.cpp
  calls/coalesced.cpp
  calls/derivatives.cpp
  calls/exchange_counts.cpp
  calls/functional.cpp
  calls/functional_call.cpp
  calls/in_place.cpp
  calls/messages.cpp
  calls/multi_tensor.cpp
  calls/new_tensor.cpp
  calls/out_of_place.cpp
  calls/overlap.cpp
  calls/packing.cpp
  calls/rehearsal.cpp
  calls/share.cpp
  calls/sparse.cpp
  calls/split.cpp
  calls/stage.cpp
  calls/training.cpp
  frontend/all_gather_start.cpp
  frontend/backend_names.cpp
  frontend/connect.cpp
  frontend/frontend.cpp
  frontend/init.cpp
  frontend/lifetime.cpp
  frontend/merge.cpp
  frontend/pickled_state.cpp
  frontend/process_group.cpp
  frontend/recovery.cpp
  frontend/run_local.cpp
  frontend/subgroup.cpp
  frontend/transports.cpp
  group/cpu_call.cpp
  group/cpu_runs.cpp
  group/gpu_runs.cpp
  group/group.cpp
  group/hooks.cpp
  group/launch_tracker.cpp
  group/launched_call.cpp
  group/work.cpp
  interop/adopt.cpp
  interop/c10d_registry.cpp
  interop/c_api.cpp
  interop/completed_store.cpp
  interop/data_parallel.cpp
  interop/torch_backend.cpp
  interop/torch_work.cpp
  ops/archive.cpp
  ops/expect_op.cpp
  ops/functional_op.cpp
  ops/in_place_op.cpp
  ops/lowering.cpp
  ops/package.cpp
  ops/saved_file.cpp
  store/c10d_store.cpp
  store/file_store.cpp
  store/store.cpp
  store/tcp.cpp
  transport/gloo/connect.cpp
  transport/gloo/gloo_network.cpp
  transport/gloo/stock_gloo.cpp)
target_include_directories(dist_c10d_tensors PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(dist_c10d_tensors PUBLIC dist_c10d_includes)
target_precompile_headers(dist_c10d_tensors PRIVATE <ATen/ATen.h> <torch/custom_class.h>)

if(TARGET nlohmann_json::nlohmann_json)
  target_sources(dist_c10d_tensors PRIVATE ops/graph_handles.cpp)
  target_link_libraries(dist_c10d_tensors PRIVATE nlohmann_json::nlohmann_json)
else()
  target_sources(dist_c10d_tensors PRIVATE ops/graph_handles_unread.cpp)
endif()

# Everything but TorchScript.
add_library(dist_c10d_core SHARED)
add_library(dist_c10d::core ALIAS dist_c10d_core)
target_link_libraries(dist_c10d_core PUBLIC dist_c10d_includes PRIVATE dist_c10d_plumbing dist_c10d_tensors)
target_link_options(dist_c10d_core PRIVATE ${DIST_C10D_LIBRARY_LINK_OPTIONS})
add_dependencies(product dist_c10d_core)
install(TARGETS dist_c10d_core DESTINATION lib)

set_property(SOURCE base/types.cpp PROPERTY COMPILE_DEFINITIONS
             DIST_C10D_VERSION="${PROJECT_VERSION}" DIST_C10D_TORCH_VERSION="${DIST_C10D_TORCH_VERSION}")
set_property(SOURCE backend/plugins.cpp PROPERTY COMPILE_DEFINITIONS
             DIST_C10D_NCCL_LEFT_OUT_BECAUSE="${NCCL_LEFT_OUT_BECAUSE}"
             DIST_C10D_MPI_LEFT_OUT_BECAUSE="${MPI_LEFT_OUT_BECAUSE}")
set_property(SOURCE transport/ucx/connect.cpp PROPERTY COMPILE_DEFINITIONS
             DIST_C10D_UCX_LEFT_OUT_BECAUSE="${UCX_LEFT_OUT_BECAUSE}")

# The kernels' vectors never cross a file's boundary, so their calling convention does not matter.
set_property(SOURCE backend/cpu/reduce.cpp PROPERTY COMPILE_OPTIONS -Wno-psabi -O3)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(dist_c10d_plumbing PRIVATE
    backend/cpu/kernel_avx2.cpp backend/cpu/kernel_avx512.cpp)
  set_property(SOURCE backend/cpu/kernel_avx2.cpp PROPERTY COMPILE_OPTIONS -mavx2 -mf16c)
  set_property(SOURCE backend/cpu/kernel_avx512.cpp PROPERTY COMPILE_OPTIONS -mavx512bw)
  # Where it is not implemented, PREFETCHW does nothing.
  set_property(SOURCE transport/shm/messages.cpp transport/shm/steps.cpp PROPERTY COMPILE_OPTIONS -mprfchw)
endif()

# Stands in for the Gloo headers that ProcessGroupGloo.hpp includes, where libtorch lacks them.
if(NOT EXISTS ${DIST_C10D_TORCH_INCLUDE_DIR}/gloo/context.h)
  set(stand_ins ${CMAKE_CURRENT_BINARY_DIR}/gloo_stand_ins)
  foreach(header algorithm common/error context rendezvous/store transport/device)
    file(CONFIGURE OUTPUT ${stand_ins}/gloo/${header}.h
         CONTENT "#include \"transport/gloo/declarations.h\"\n")
  endforeach()
  set_property(SOURCE transport/gloo/stock_gloo.cpp PROPERTY INCLUDE_DIRECTORIES ${stand_ins})
endif()

set_property(SOURCE calls/derivatives.cpp interop/data_parallel.cpp
             PROPERTY INCLUDE_DIRECTORIES ${CMAKE_CURRENT_SOURCE_DIR}/calls/stand_ins)

# A small call passes through a dozen of these files in a fraction of a microsecond.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT DIST_C10D_SANITIZE)
  set(hot_path backend/cpu/mailbox backend/cpu/schedule base/process calls/call calls/in_place
      calls/messages calls/stage frontend/frontend frontend/transports group/cpu_runs group/progress
      transport/shm/messages transport/shm/steps)
  list(APPEND hot_path calls/exchange_counts calls/functional calls/functional_call
       calls/new_tensor calls/out_of_place calls/rehearsal)
  list(TRANSFORM hot_path APPEND .cpp)
  set_property(SOURCE ${hot_path} APPEND PROPERTY COMPILE_OPTIONS -flto -O3 -fno-plt -fno-tree-slp-vectorize)
  target_link_options(dist_c10d_tensors INTERFACE -flto=auto)
endif()
