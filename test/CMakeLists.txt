add_subdirectory(cpp)
add_subdirectory(cuda_double)
add_subdirectory(fuzz)
add_subdirectory(gpu)
add_subdirectory(guest)
add_subdirectory(interop)
add_subdirectory(serving)

# The tests build this against an installed package. Here it only gives clang-tidy a command.
add_library(downstream_for_lint OBJECT EXCLUDE_FROM_ALL packaging/downstream/only_load.cpp)
target_link_libraries(downstream_for_lint PRIVATE dist_c10d)
