find_library(DIST_C10D_TORCH_PYTHON torch_python REQUIRED NO_DEFAULT_PATH
             HINTS ${DIST_C10D_TORCH_HINTS} PATH_SUFFIXES lib)

# add_extension(TARGET MODULE_NAME LIBRARY SOURCE...)
function(add_extension target module_name library)
  Python_add_library(${target} MODULE WITH_SOABI ${ARGN})
  target_link_libraries(${target} PRIVATE ${library} ${DIST_C10D_TORCH_PYTHON})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  set_target_properties(${target} PROPERTIES
                        OUTPUT_NAME ${module_name} LIBRARY_OUTPUT_DIRECTORY ${PACKAGE_DIR}
                        INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../torch/lib")
  add_dependencies(product ${target})
  if(SKBUILD)
    install(TARGETS ${target} DESTINATION .)
  endif()
endfunction()

add_extension(python_extension _C dist_c10d_core
  extension/definitions.cpp
  extension/files.cpp
  extension/function.cpp
  extension/future.cpp
  extension/interop.cpp
  extension/module.cpp
  extension/objects.cpp)
add_extension(python_torchscript _C_torchscript dist_c10d extension/torchscript.cpp)

# Most of a file's time goes to libtorch's headers, so they are read once for all but the largest.
set_target_properties(python_extension PROPERTIES UNITY_BUILD ON)
set_property(SOURCE extension/definitions.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)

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
  install(FILES ${PACKAGE_DIR}/_build_info.py DESTINATION .)
  install(FILES _dist_c10d_command.py DESTINATION ${SKBUILD_PLATLIB_DIR})
endif()
