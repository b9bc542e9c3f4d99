add_executable(interop_rank interop_rank.cpp)
target_link_libraries(interop_rank PRIVATE dist_c10d)

add_executable(package_rank package_rank.cpp)
target_link_libraries(package_rank PRIVATE dist_c10d_core)
