add_library(dist_c10d_torchbind OBJECT library.cpp load.cpp shard_set.cpp tracing.cpp)
set_target_properties(dist_c10d_torchbind PROPERTIES UNITY_BUILD ON)
target_link_libraries(dist_c10d_torchbind PUBLIC dist_c10d_includes)
target_include_directories(dist_c10d_torchbind PUBLIC ${PROJECT_SOURCE_DIR})
share_torch_headers(dist_c10d_torchbind)

add_library(dist_c10d SHARED)
add_library(dist_c10d::dist_c10d ALIAS dist_c10d)
target_link_libraries(dist_c10d PUBLIC dist_c10d_core PRIVATE dist_c10d_torchbind)
target_link_options(dist_c10d PRIVATE ${DIST_C10D_LIBRARY_LINK_OPTIONS})
add_dependencies(product dist_c10d)
install(TARGETS dist_c10d DESTINATION lib)

if(DIST_C10D_SANITIZE)
  # That check needs the type information of c10::DynamicType, which libtorch does not export.
  target_compile_options(dist_c10d_torchbind PRIVATE -fno-sanitize=vptr)
endif()
