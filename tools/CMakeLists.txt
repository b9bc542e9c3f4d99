if(NOT TARGET CLI11::CLI11 OR NOT TARGET nlohmann_json::nlohmann_json)
  message(STATUS "dist_c10d: leaving the dist-c10d command and the benchmarks out: they need CLI11 "
                 "and nlohmann_json (in Debian, libcli11-dev and nlohmann-json3-dev)")
  return()
endif()

# What links no libtorch: the command line, the launcher and the benchmarks' method.
add_library(tools_common STATIC
            cli/command_line.cpp cli/options.cpp cli/status.cpp
            cli/launch/cores.cpp cli/launch/launch.cpp cli/launch/rank.cpp cli/launch/relay.cpp
            cli/launch/source.cpp cli/launch/streams.cpp cli/launch/supervisor.cpp
            bench/case.cpp bench/measure.cpp bench/sweep.cpp)
target_include_directories(tools_common PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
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
add_executable(dist-c10d-bench bench/bench.cpp)
target_link_libraries(dist-c10d-bench PRIVATE tools_common dist_c10d_core ${CMAKE_DL_LIBS})

set(commands dist-c10d dist-c10d-info dist-c10d-inspect dist-c10d-bench)
add_dependencies(product ${commands})
install(TARGETS ${commands} DESTINATION bin)

if(NOT DIST_C10D_DEVELOPER)
  return()
endif()

# What bench/compare.py runs. FindMPI knows one MPI at a time, so each one's own compiler is used.
add_custom_target(benchmarks ALL)
add_executable(package_bench bench/package_bench.cpp)
target_link_libraries(package_bench PRIVATE dist_c10d_core)
add_dependencies(benchmarks package_bench)
add_dependencies(benchmarks product gpt2_server llama_server)
file(GLOB shared_headers bench/*.h cli/*.h cli/launch/cores.h)
set(cli11_headers $<TARGET_PROPERTY:CLI11::CLI11,INTERFACE_INCLUDE_DIRECTORIES>)
foreach(flavor openmpi mpich)
  find_program(DIST_C10D_MPICXX_${flavor} mpicxx.${flavor})
  if(DIST_C10D_MPICXX_${flavor} AND NOT DIST_C10D_SANITIZE)
    set(program ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/mpi_bench_${flavor})
    add_custom_command(
      OUTPUT ${program}
      COMMAND ${DIST_C10D_MPICXX_${flavor}} -std=c++20 -O2 -I. -DMPI_FLAVOR="${flavor}"
              "-idirafter$<JOIN:${cli11_headers},;-idirafter>"
              bench/mpi_bench.cpp $<TARGET_FILE:tools_common> -o ${program}
      DEPENDS bench/mpi_bench.cpp ${shared_headers} tools_common
      WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
      COMMAND_EXPAND_LISTS VERBATIM)
    add_custom_target(build_mpi_bench_${flavor} DEPENDS ${program})
    add_dependencies(benchmarks build_mpi_bench_${flavor})
  endif()
endforeach()

# Only so that clang-tidy has a command for it.
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  add_library(mpi_bench_for_lint OBJECT EXCLUDE_FROM_ALL bench/mpi_bench.cpp)
  target_link_libraries(mpi_bench_for_lint PRIVATE tools_common MPI::MPI_CXX)
  target_compile_definitions(mpi_bench_for_lint PRIVATE MPI_FLAVOR="any")
endif()
