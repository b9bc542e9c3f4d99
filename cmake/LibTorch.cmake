# Defines dist_c10d::torch, the part of libtorch that needs no CUDA header. Torch's own CMake
# package is avoided: with a CUDA build of torch it fails where there is no CUDA toolkit.
#
# libtorch is looked for in the Python interpreter's torch, in DIST_C10D_TORCH_HINTS, and on
# CMAKE_PREFIX_PATH.

if(TARGET dist_c10d::torch)
  return()
endif()

if(Python_EXECUTABLE)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE _torch_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(_torch_package)
    # conda keeps headers and libraries under the prefix, four levels above the package.
    get_filename_component(_conda_prefix ${_torch_package}/../../../.. ABSOLUTE)
    list(PREPEND DIST_C10D_TORCH_HINTS ${_torch_package} ${_conda_prefix})
  endif()
endif()

find_library(DIST_C10D_TORCH_CPU torch_cpu HINTS ${DIST_C10D_TORCH_HINTS} PATH_SUFFIXES lib)
find_path(DIST_C10D_TORCH_INCLUDE_DIR torch/csrc/distributed/c10d/Backend.hpp
          HINTS ${DIST_C10D_TORCH_HINTS} PATH_SUFFIXES include)
if(NOT DIST_C10D_TORCH_CPU OR NOT DIST_C10D_TORCH_INCLUDE_DIR)
  message(FATAL_ERROR "libtorch was not found. Install torch for the Python interpreter, or add "
                      "the folder that holds its include/ and lib/ to CMAKE_PREFIX_PATH.")
endif()
file(REAL_PATH ${DIST_C10D_TORCH_CPU} DIST_C10D_TORCH_LIBRARY_DIR)
get_filename_component(DIST_C10D_TORCH_LIBRARY_DIR ${DIST_C10D_TORCH_LIBRARY_DIR} DIRECTORY)

file(STRINGS ${DIST_C10D_TORCH_INCLUDE_DIR}/torch/headeronly/version.h _version_lines
     REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" _version_parts "${_version_lines}")
list(JOIN _version_parts "." DIST_C10D_TORCH_VERSION)

add_library(dist_c10d::torch INTERFACE IMPORTED)
target_include_directories(dist_c10d::torch INTERFACE ${DIST_C10D_TORCH_INCLUDE_DIR}
                           ${DIST_C10D_TORCH_INCLUDE_DIR}/torch/csrc/api/include)
target_compile_definitions(dist_c10d::torch INTERFACE USE_DISTRIBUTED)
target_link_libraries(dist_c10d::torch INTERFACE ${DIST_C10D_TORCH_LIBRARY_DIR}/libtorch_cpu.so
                      ${DIST_C10D_TORCH_LIBRARY_DIR}/libc10.so)
# conda's libtorch needs the newer libstdc++ that lies beside it.
target_link_directories(dist_c10d::torch INTERFACE ${DIST_C10D_TORCH_LIBRARY_DIR})
# An AOTInductor package needs libtorch.so. It is found through a program's RPATH, not its RUNPATH.
target_link_options(dist_c10d::torch INTERFACE
                    "$<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:LINKER:--disable-new-dtags>")
