# The headers and the CMake package, both in the build tree's package and installed. Targets are
# installed where they are defined.
include(CMakePackageConfigHelpers)

file(GLOB public_headers ${PROJECT_SOURCE_DIR}/csrc/include/dist_c10d/*.h)
install(FILES ${public_headers} DESTINATION include/dist_c10d)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/csrc/include ${PACKAGE_DIR}/include SYMBOLIC)

if(NOT SKBUILD)
  get_filename_component(BUILD_TORCH_ROOT ${DIST_C10D_TORCH_LIBRARY_DIR} DIRECTORY)
endif()
set(config_dir lib/cmake/dist_c10d)
configure_package_config_file(cmake/dist_c10dConfig.cmake.in
                              ${PACKAGE_DIR}/${config_dir}/dist_c10dConfig.cmake
                              INSTALL_DESTINATION ${config_dir})
write_basic_package_version_file(${PACKAGE_DIR}/${config_dir}/dist_c10dConfigVersion.cmake
                                 COMPATIBILITY AnyNewerVersion)
configure_file(cmake/LibTorch.cmake ${PACKAGE_DIR}/${config_dir}/LibTorch.cmake COPYONLY)
install(DIRECTORY ${PACKAGE_DIR}/${config_dir}/ DESTINATION ${config_dir})

configure_file(cmake/dist_c10d.pc.in ${PACKAGE_DIR}/lib/pkgconfig/dist_c10d.pc @ONLY)
install(FILES ${PACKAGE_DIR}/lib/pkgconfig/dist_c10d.pc DESTINATION lib/pkgconfig)
# As sources, since a compiled module suits only one compiler and one MPI.
install(DIRECTORY fortran DESTINATION share/dist_c10d)
file(MAKE_DIRECTORY ${PACKAGE_DIR}/share/dist_c10d)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/fortran ${PACKAGE_DIR}/share/dist_c10d/fortran SYMBOLIC)
