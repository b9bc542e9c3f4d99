if(NOT TARGET CLI11::CLI11)
  message(STATUS "dist_c10d: leaving the dist-c10d command and the benchmarks out: they need CLI11 "
                 "(in Debian, libcli11-dev)")
  return()
endif()

# What links no libtorch: the command line, the launcher and the benchmarks' method.
file(GLOB launcher CONFIGURE_DEPENDS cli/launch/*.cpp)
add_library(tools_common STATIC
            cli/command_line.cpp cli/options.cpp cli/status.cpp ${launcher}
            bench/case.cpp bench/measure.cpp bench/sweep.cpp bench/turns.cpp)
# Most of each file's time would go to CLI11's header.
set_target_properties(tools_common PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(tools_common PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}
                           PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
target_link_libraries(tools_common PUBLIC CLI11::CLI11 torch_fmt
                      PRIVATE nlohmann_json::nlohmann_json Threads::Threads)

add_executable(dist-c10d cli/main.cpp)
target_link_libraries(dist-c10d PRIVATE tools_common)
target_compile_definitions(dist-c10d PRIVATE DIST_C10D_VERSION="${PROJECT_VERSION}")

# dist-c10d finds these beside itself.
add_executable(dist-c10d-info cli/info.cpp)
target_link_libraries(dist-c10d-info PRIVATE tools_common dist_c10d_core)
add_executable(dist-c10d-inspect cli/inspect.cpp)
target_link_libraries(dist-c10d-inspect PRIVATE tools_common dist_c10d)
add_executable(dist-c10d-follow cli/follow.cpp)
target_link_libraries(dist-c10d-follow PRIVATE tools_common dist_c10d_core)
add_executable(dist-c10d-bench bench/bench.cpp)
target_link_libraries(dist-c10d-bench PRIVATE tools_common dist_c10d_core ${CMAKE_DL_LIBS})

set(commands dist-c10d-info dist-c10d-inspect dist-c10d-follow dist-c10d-bench)
share_torch_headers(${commands})
list(APPEND commands dist-c10d)
add_dependencies(product ${commands})
install(TARGETS ${commands} DESTINATION bin)

if(NOT DIST_C10D_DEVELOPER)
  return()
endif()

# What bench/compare.py runs.
add_custom_target(benchmarks ALL)
add_tensor_program(package_bench bench/package_bench.cpp dist_c10d_core)
add_tensor_program(trainer_bench bench/trainer_bench.cpp dist_c10d_core)
add_tensor_program(limits_bench bench/limits_bench.cpp tools_common dist_c10d::torch)
# Until bench/peers.py links it with DeepSpeed's code.
add_library(deepspeed_bench STATIC EXCLUDE_FROM_ALL bench/deepspeed_bench.cpp)
target_link_libraries(deepspeed_bench PRIVATE tools_common dist_c10d::torch)
add_dependencies(benchmarks product limits_bench text_server package_bench trainer_bench)
foreach(flavor IN LISTS MPI_FLAVORS)
  add_executable(mpi_bench_${flavor} bench/mpi_bench.cpp)
  target_link_libraries(mpi_bench_${flavor} PRIVATE tools_common mpi::${flavor})
  target_compile_definitions(mpi_bench_${flavor} PRIVATE MPI_FLAVOR="${flavor}")
  add_tensor_program(exchange_bench_${flavor} bench/exchange_bench.cpp dist_c10d_core mpi::${flavor})
  add_dependencies(benchmarks mpi_bench_${flavor} exchange_bench_${flavor})
endforeach()
add_tensor_program(package_checks_bench bench/package_checks_bench.cpp dist_c10d_core)
add_tensor_program(shard_set_bench bench/shard_set_bench.cpp dist_c10d)
add_dependencies(benchmarks package_checks_bench shard_set_bench)
