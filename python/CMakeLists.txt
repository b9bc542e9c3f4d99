find_library(DIST_C10D_TORCH_PYTHON torch_python REQUIRED NO_DEFAULT_PATH
             HINTS ${DIST_C10D_TORCH_HINTS} PATH_SUFFIXES lib)

Python_add_library(python_extension MODULE WITH_SOABI extension/files.cpp extension/function.cpp
                   extension/interop.cpp extension/module.cpp extension/values.cpp)
target_link_libraries(python_extension PRIVATE dist_c10d_core ${DIST_C10D_TORCH_PYTHON})
share_torch_headers(python_extension)
set_target_properties(python_extension PROPERTIES UNITY_BUILD ON
                      OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${PACKAGE_DIR}
                      INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../torch/lib")
add_dependencies(product python_extension)

configure_file(dist_c10d/_build_info.py.in ${PACKAGE_DIR}/_build_info.py)
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/dist_c10d
     dist_c10d/*.py dist_c10d/*.pyi dist_c10d/py.typed)
foreach(module IN LISTS modules)
  get_filename_component(folder ./${module} DIRECTORY)
  file(MAKE_DIRECTORY ${PACKAGE_DIR}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/dist_c10d/${module} ${PACKAGE_DIR}/${module} SYMBOLIC)
  if(SKBUILD)
    install(FILES dist_c10d/${module} DESTINATION ${folder})
  endif()
endforeach()

if(SKBUILD)
  install(TARGETS python_extension DESTINATION .)
  install(FILES ${PACKAGE_DIR}/_build_info.py DESTINATION .)
  install(FILES _dist_c10d_command.py DESTINATION ${SKBUILD_PLATLIB_DIR})
endif()
