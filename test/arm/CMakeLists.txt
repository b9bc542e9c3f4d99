# The tests of the code that differs on Arm (waits, fences, the clock and reductions), for qemu-user.
# `tools/dev test --arm` configures and runs this.
cmake_minimum_required(VERSION 3.22)
project(dist_c10d_on_arm LANGUAGES CXX)

# libtorch crashes on the host's /proc/cpuinfo, so qemu is given a root that describes a Neoverse N1.
set(root ${PROJECT_BINARY_DIR}/root)
cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
foreach(count RANGE 1 ${cores})
  math(EXPR core "${count} - 1")
  string(APPEND cpuinfo "processor : ${core}\nFeatures : fp asimd\nCPU implementer : 0x41\n"
         "CPU architecture: 8\nCPU variant : 0x3\nCPU part : 0xd0c\nCPU revision : 1\n\n")
endforeach()
file(WRITE ${root}/proc/cpuinfo "${cpuinfo}")
file(CREATE_LINK /usr/aarch64-linux-gnu/lib ${root}/lib SYMBOLIC)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -cpu neoverse-n1 -L ${root})

foreach(plugin NCCL MPI UCX)
  set(DIST_C10D_${plugin} OFF CACHE BOOL "")
endforeach()
add_subdirectory(../.. product EXCLUDE_FROM_ALL)
add_subdirectory(/usr/src/googletest/googletest googletest EXCLUDE_FROM_ALL)

set(CMAKE_CXX_STANDARD 20)
# A cross linker does not look where libtorch says that its CUDA libraries are.
add_link_options(LINKER:--allow-shlib-undefined)
add_library(plumbing STATIC)
target_link_libraries(plumbing PUBLIC dist_c10d_kernels dist_c10d_plumbing)

add_executable(arm_tests ../cpp/kernel_test.cpp ../cpp/mailbox_test.cpp ../cpp/recorder_test.cpp
               ../cpp/uncached_copy_test.cpp)
target_link_libraries(arm_tests PRIVATE plumbing gtest_main)
target_compile_options(arm_tests PRIVATE -O1 -Wno-psabi)
add_executable(engine_stress ../cpp/engine_stress.cpp)
target_link_libraries(engine_stress PRIVATE plumbing)

enable_testing()
foreach(program arm_tests engine_stress)
  add_test(NAME ${program} COMMAND ${program})
  set_tests_properties(${program} PROPERTIES TIMEOUT 300 ENVIRONMENT OMP_NUM_THREADS=1)
endforeach()
