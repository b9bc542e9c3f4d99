# The headers and the CMake package. Targets are installed where they are defined.
include(CMakePackageConfigHelpers)

file(GLOB public_headers ${PROJECT_SOURCE_DIR}/csrc/dist_c10d/*.h)
install(FILES ${public_headers} DESTINATION include/dist_c10d)

if(NOT SKBUILD)
  get_filename_component(BUILD_TORCH_ROOT ${DIST_C10D_TORCH_LIBRARY_DIR} DIRECTORY)
endif()
configure_package_config_file(cmake/dist_c10dConfig.cmake.in dist_c10dConfig.cmake
                              INSTALL_DESTINATION lib/cmake/dist_c10d)
write_basic_package_version_file(dist_c10dConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/dist_c10dConfig.cmake
              ${PROJECT_BINARY_DIR}/dist_c10dConfigVersion.cmake cmake/LibTorch.cmake
        DESTINATION lib/cmake/dist_c10d)
