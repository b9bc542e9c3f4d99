# `tools/dev fuzz` builds these, with Clang. In any other build they only give clang-tidy commands.
set(parsers base/background base/descriptor base/key base/process base/socket base/text base/types base/waiting
    frontend/pickled_state frontend/process_group membership/invitation membership/link
    membership/roster membership/url store/file_store store/store)
list(TRANSFORM parsers REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/csrc/\\1.cpp")
add_library(fuzzed_parsers STATIC EXCLUDE_FROM_ALL ${parsers})
target_include_directories(fuzzed_parsers PUBLIC ${PROJECT_SOURCE_DIR}/csrc)
target_link_libraries(fuzzed_parsers PUBLIC dist_c10d_includes ${DIST_C10D_CRYPTO} PRIVATE torch_fmt)
target_compile_definitions(fuzzed_parsers PRIVATE DIST_C10D_VERSION="${PROJECT_VERSION}"
                           DIST_C10D_TORCH_VERSION="${DIST_C10D_TORCH_VERSION}")
target_compile_options(fuzzed_parsers PUBLIC -O1 -fsanitize=fuzzer-no-link -ffunction-sections)
# A handle's constructor shares a file with methods that would bring in the whole library.
target_link_options(fuzzed_parsers INTERFACE -fsanitize=fuzzer LINKER:--gc-sections,-z,start-stop-gc
                    LINKER:--exclude-libs,$<TARGET_FILE_NAME:fuzzed_parsers>)

foreach(name control_messages handshake pickled_state store_file urls)
  add_executable(fuzz_${name} EXCLUDE_FROM_ALL ${name}.cpp)
  target_link_libraries(fuzz_${name} PRIVATE fuzzed_parsers)
endforeach()
