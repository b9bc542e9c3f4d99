add_custom_target(product)
add_subdirectory(backend/c10d/nccl)
add_subdirectory(backend/c10d/mpi)
add_subdirectory(transport/ucx)

add_library(dist_c10d_includes INTERFACE)
target_include_directories(dist_c10d_includes INTERFACE include)
target_link_libraries(dist_c10d_includes INTERFACE dist_c10d::torch Threads::Threads ${CMAKE_DL_LIBS})

# Every source here, but those of the libraries that are loaded on demand.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*.cpp */*/*.cpp)
list(FILTER sources EXCLUDE REGEX "^transport/ucx/|/kernel_")
list(APPEND sources backend/c10d/nccl/connect.cpp transport/ucx/connect.cpp)

# The parts that need no tensor, and so compile in a second or two.
set(plumbing base/ membership/ backend/cpu/ backend/header group/callback_queue group/progress group/trace_file
    store/connection store/forwarder store/interfaces store/key_file store/last_job store/rank_list
    store/signed_store transport/network/ transport/shm/ transport/ucx/)
list(JOIN plumbing "|" is_plumbing)
set(plumbing ${sources})
list(FILTER plumbing INCLUDE REGEX "^(${is_plumbing})")
list(REMOVE_ITEM sources ${plumbing})

# It needs no headers, so the name that has a version will do.
find_library(DIST_C10D_CRYPTO NAMES crypto libcrypto.so.4 libcrypto.so.3 libcrypto.so.1.1
             HINTS ${DIST_C10D_TORCH_LIBRARY_DIR} NAMES_PER_DIR REQUIRED)

add_library(dist_c10d_plumbing OBJECT ${plumbing})
target_include_directories(dist_c10d_plumbing PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(dist_c10d_plumbing PUBLIC dist_c10d_includes ${DIST_C10D_CRYPTO} PRIVATE torch_fmt)

add_library(dist_c10d_tensors OBJECT ${sources})
target_include_directories(dist_c10d_tensors PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(dist_c10d_tensors PUBLIC dist_c10d_includes PRIVATE nlohmann_json::nlohmann_json)
target_precompile_headers(dist_c10d_tensors PRIVATE <ATen/ATen.h> <torch/custom_class.h>)

# Most of a file's time goes to libtorch's templates, so each layer is compiled as one file. CMake
# leaves out those that have options of their own.
set_target_properties(dist_c10d_tensors PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
  string(REGEX MATCH "^[a-z]+" layer ${source})
  set_property(SOURCE ${source} PROPERTY UNITY_GROUP ${layer})
endforeach()
# Its header makes the names in functorch's ambiguous.
set_property(SOURCE calls/autograd_nodes.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)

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
  set_property(SOURCE transport/shm/messages.cpp transport/shm/exchanges.cpp PROPERTY COMPILE_OPTIONS -mprfchw)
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

# A small call passes through a dozen of these files in a fraction of a microsecond.
set(hot_path backend/cpu/mailbox backend/cpu/outbox backend/cpu/executor backend/cpu/plan backend/cpu/plan_flat base/process calls/call
    calls/exchange_counts calls/functional calls/functional_call calls/in_place calls/messages
    calls/new_tensor calls/out_of_place calls/rehearsal calls/stage frontend/frontend
    frontend/transports group/cpu_runs group/progress transport/shm/messages transport/shm/exchanges)
list(TRANSFORM hot_path APPEND .cpp)
# With any compiler, so that the same files share their names in every build.
set_property(SOURCE ${hot_path} PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT DIST_C10D_SANITIZE)
  set_property(SOURCE ${hot_path} APPEND PROPERTY COMPILE_OPTIONS -flto -O3 -fno-plt -fno-tree-slp-vectorize)
  target_link_options(dist_c10d_tensors INTERFACE -flto=auto)
endif()
