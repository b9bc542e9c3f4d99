find_library(DIST_C10D_TORCH_PYTHON torch_python REQUIRED NO_DEFAULT_PATH
             HINTS ${DIST_C10D_TORCH_HINTS} PATH_SUFFIXES lib)

Python_add_library(python_extension MODULE WITH_SOABI extension/module.cpp extension/interop.cpp)
target_link_libraries(python_extension PRIVATE dist_c10d ${DIST_C10D_TORCH_PYTHON})
target_compile_options(python_extension PRIVATE -O1)
set_target_properties(python_extension PROPERTIES
                      OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${PACKAGE_DIR}
                      INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../torch/lib")
add_dependencies(product python_extension)

configure_file(dist_c10d/_build_info.py.in ${PACKAGE_DIR}/_build_info.py)
file(GLOB modules CONFIGURE_DEPENDS dist_c10d/*.py dist_c10d/*.pyi dist_c10d/py.typed)
foreach(module IN LISTS modules)
  get_filename_component(name ${module} NAME)
  file(CREATE_LINK ${module} ${PACKAGE_DIR}/${name} SYMBOLIC)
endforeach()

if(SKBUILD)
  install(TARGETS python_extension DESTINATION .)
  install(FILES ${modules} ${PACKAGE_DIR}/_build_info.py DESTINATION .)
  install(FILES _dist_c10d_command.py DESTINATION ${SKBUILD_PLATLIB_DIR})
endif()
