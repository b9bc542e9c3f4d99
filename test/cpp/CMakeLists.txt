include(CheckLinkerFlag)
add_custom_target(cpp_tests)

find_package(GTest QUIET)
if(GTest_FOUND)
  add_executable(dist_c10d_tests adapter_test.cpp allocation_test.cpp api_test.cpp engine_test.cpp
                 faults_test.cpp parsers_test.cpp recorder_test.cpp uncached_copy_test.cpp
                 watch_test.cpp)
  # The objects, not the library, so that the tests can reach what it does not export.
  target_link_libraries(dist_c10d_tests PRIVATE dist_c10d_plumbing dist_c10d_tensors
                        dist_c10d_torchbind GTest::gtest_main)
  target_precompile_headers(dist_c10d_tests REUSE_FROM dist_c10d_tensors)
  # As the precompiled header was built.
  set_target_properties(dist_c10d_tests PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(dist_c10d_tests PRIVATE -fPIC -Wno-psabi -O1)
  add_dependencies(cpp_tests dist_c10d_tests)

  add_test(NAME googletest COMMAND dist_c10d_tests --gtest_brief=1)
  set_tests_properties(googletest PROPERTIES TIMEOUT 300 ENVIRONMENT OMP_NUM_THREADS=1)
endif()

check_linker_flag(CXX -fsanitize=thread HAS_THREAD_SANITIZER)
if(NOT HAS_THREAD_SANITIZER)
  message(STATUS "dist_c10d: skipping shm_stress: the compiler has no ThreadSanitizer")
elseif(NOT DIST_C10D_SANITIZE)
  set(sources ${PROJECT_SOURCE_DIR}/csrc)
  add_executable(shm_stress shm_stress.cpp ${sources}/transport/shm/segment.cpp
                 ${sources}/transport/shm/shm_transport.cpp ${sources}/transport/shm/uncached_copy.cpp
                 ${sources}/base/descriptor.cpp)
  target_include_directories(shm_stress PRIVATE ${sources} ${sources}/include)
  # It cannot see fences. Ours only decide who sleeps; data is ordered by acquire and release.
  target_compile_options(shm_stress PRIVATE -fsanitize=thread -g1 $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  target_link_options(shm_stress PRIVATE -fsanitize=thread)
  add_dependencies(cpp_tests shm_stress)

  # Older runtimes cannot start under the address randomisation of newer kernels.
  add_test(NAME shm_stress COMMAND setarch --addr-no-randomize $<TARGET_FILE:shm_stress>)
  set_tests_properties(shm_stress PROPERTIES TIMEOUT 120)
endif()
