cmake_minimum_required(VERSION 3.22)
project(dist_c10d VERSION 0.3.0 LANGUAGES CXX)

option(DIST_C10D_PYTHON "Build the Python package" OFF)
option(DIST_C10D_NCCL "Build the NCCL backend, if libtorch has CUDA" ON)
option(DIST_C10D_MPI "Build the MPI backend, if MPI is installed" ON)
option(DIST_C10D_UCX "Build the UCX transport, if UCX is installed" ON)
option(DIST_C10D_DEVELOPER "Add the examples, tests and benchmarks; warnings are errors" OFF)
option(DIST_C10D_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Designated initialisers leave fields out on purpose.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  # It warns of any function that takes a temporary and returns a reference, as `declare` does.
  add_compile_options(-Wno-dangling-reference)
endif()
if(DIST_C10D_DEVELOPER)
  add_compile_options(-Werror)
endif()
if(DIST_C10D_SANITIZE)
  # The check of vptrs needs a free descriptor, and type information that libtorch does not export.
  add_compile_options(-fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all -O0 -g1
                      -Wno-error)
  add_link_options(-fsanitize=address,undefined)
endif()

if(DIST_C10D_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()
find_package(Threads REQUIRED)
include(cmake/LibTorch.cmake)
include(cmake/HeaderLibraries.cmake)

# fmt's headers lie among libtorch's, which exports none of its compiled part.
add_library(torch_fmt INTERFACE IMPORTED)
target_include_directories(torch_fmt INTERFACE ${DIST_C10D_TORCH_INCLUDE_DIR})
target_compile_definitions(torch_fmt INTERFACE FMT_HEADER_ONLY)

# The build tree is laid out as the wheel is, so that it can be imported and run in place.
set(PACKAGE_DIR ${PROJECT_BINARY_DIR}/package/dist_c10d)
file(MAKE_DIRECTORY ${PACKAGE_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PACKAGE_DIR}/lib)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# The libraries and the commands find each other at ../bin and ../lib.
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${PACKAGE_DIR}/bin SYMBOLIC)
file(CREATE_LINK ${CMAKE_LIBRARY_OUTPUT_DIRECTORY} ${PROJECT_BINARY_DIR}/lib SYMBOLIC)
if(SKBUILD)
  # libtorch is in torch/lib beside this package, or, with conda, in the prefix's lib.
  set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib;$ORIGIN/../../torch/lib;$ORIGIN/../../../..")
else()
  set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib;${DIST_C10D_TORCH_LIBRARY_DIR}")
endif()

set(DIST_C10D_LIBRARY_LINK_OPTIONS LINKER:--no-undefined LINKER:-z,nodelete LINKER:-Bsymbolic-functions
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)

# libtorch's headers are most of what a file compiles, so targets share the core's precompiled ones.
function(share_torch_headers)
  foreach(target IN LISTS ARGN)
    target_precompile_headers(${target} REUSE_FROM dist_c10d_tensors)
    # As they were built, and in a program too.
    set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
    target_compile_options(${target} PRIVATE -fPIC)
  endforeach()
endfunction()

if(DIST_C10D_DEVELOPER)
  include(cmake/DeveloperPrograms.cmake)
endif()
add_subdirectory(csrc)
add_subdirectory(torchbind)
add_subdirectory(tools)
if(DIST_C10D_PYTHON)
  add_subdirectory(python)
endif()
if(DIST_C10D_DEVELOPER)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(test)
endif()
include(cmake/Install.cmake)
