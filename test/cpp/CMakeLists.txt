include(CheckLinkerFlag)
add_custom_target(cpp_tests)

find_package(GTest QUIET)
if(GTest_FOUND)
  add_executable(dist_c10d_tests adapter_test.cpp allocation_test.cpp api_test.cpp cores_test.cpp
                 data_parallel_test.cpp kernel_test.cpp mailbox_test.cpp plan_test.cpp
                 faults_test.cpp joining_test.cpp block_pool_test.cpp long_message_test.cpp
                 parsers_test.cpp recorder_test.cpp scale_test.cpp uncached_copy_test.cpp watch_test.cpp)
  # The objects, not the library, so that the tests can reach what it does not export.
  target_link_libraries(dist_c10d_tests PRIVATE dist_c10d_kernels dist_c10d_plumbing dist_c10d_tensors
                        dist_c10d_torchbind GTest::gtest_main)
  share_torch_headers(dist_c10d_tests)
  set_target_properties(dist_c10d_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(dist_c10d_tests PRIVATE -Wno-psabi $<$<NOT:$<BOOL:${DIST_C10D_SANITIZE}>>:-O1>)
  add_dependencies(cpp_tests dist_c10d_tests)
  # UCX replaces the allocator's system calls, as the sanitizers do.
  if(TARGET dist_c10d_ucx AND NOT DIST_C10D_SANITIZE)
    target_sources(dist_c10d_tests PRIVATE ucx_stranger_test.cpp)
    set_property(SOURCE ucx_stranger_test.cpp PROPERTY COMPILE_DEFINITIONS
                 DIST_C10D_UCX_PLUGIN="$<TARGET_FILE:dist_c10d_ucx>")
    add_dependencies(dist_c10d_tests dist_c10d_ucx)
  endif()

  add_test(NAME googletest COMMAND dist_c10d_tests --gtest_brief=1)
  set_tests_properties(googletest PROPERTIES TIMEOUT 300
                       ENVIRONMENT "OMP_NUM_THREADS=1;DIST_C10D_KEY=for threads of one process")
endif()

check_linker_flag(CXX -fsanitize=thread HAS_THREAD_SANITIZER)
if(NOT HAS_THREAD_SANITIZER)
  message(STATUS "dist_c10d: skipping engine_stress: the compiler has no ThreadSanitizer")
elseif(NOT DIST_C10D_SANITIZE)
  # It cannot see fences. Ours only decide who sleeps; data is ordered by acquire and release.
  target_compile_options(instrumented_plumbing PUBLIC -fsanitize=thread -O1 -g1
                         -ffunction-sections -fdata-sections $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  # The linker leaves out what is not used, some of which needs the parts that know tensors.
  add_library(instrumented_archive STATIC $<TARGET_OBJECTS:dist_c10d_kernels>)
  target_link_libraries(instrumented_archive PUBLIC instrumented_plumbing)
  add_executable(engine_stress engine_stress.cpp)
  target_link_libraries(engine_stress PRIVATE instrumented_archive)
  target_link_options(engine_stress PRIVATE -fsanitize=thread -Wl,--gc-sections)
  add_dependencies(cpp_tests engine_stress)

  # Older runtimes cannot start under the address randomisation of newer kernels.
  add_test(NAME engine_stress COMMAND setarch --addr-no-randomize $<TARGET_FILE:engine_stress>)
  set_tests_properties(engine_stress PROPERTIES TIMEOUT 120)
endif()
