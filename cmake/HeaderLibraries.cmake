# Defines nlohmann_json::nlohmann_json, and CLI11::CLI11, which only the command needs. Neither is on
# PyPI from its makers, so one that is not installed is downloaded, unless the build is offline.
include(FetchContent)
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW)
endif()

function(provide_headers package oldest url sha256)
  find_package(${package} ${oldest} QUIET)
  if(${package}_FOUND OR FETCHCONTENT_FULLY_DISCONNECTED)
    return()
  endif()
  set(archive ${PROJECT_BINARY_DIR}/${package}.tar.gz)
  file(DOWNLOAD ${url} ${archive} TIMEOUT 30 STATUS status)
  if(NOT status MATCHES "^0;")
    message(WARNING "dist_c10d: ${package} is not installed, and ${url} cannot be reached")
    return()
  endif()
  # include/ has no CMakeLists.txt, so the library's own build and install rules stay out of ours.
  FetchContent_Declare(${package} URL ${archive} URL_HASH SHA256=${sha256} SOURCE_SUBDIR include)
  FetchContent_MakeAvailable(${package})
  FetchContent_GetProperties(${package} SOURCE_DIR source)
  add_library(${package}::${package} INTERFACE IMPORTED)
  target_include_directories(${package}::${package} INTERFACE ${source}/include)
endfunction()

provide_headers(CLI11 2.1.2 https://github.com/CLIUtils/CLI11/archive/v2.7.2.tar.gz
                46eef3101da70852ec7af026e09d485ccee81813331c8c6052d39344443b83da)
provide_headers(nlohmann_json 3.10 https://github.com/nlohmann/json/archive/v3.12.0.tar.gz
                4b92eb0c06d10683f7447ce9406cb97cd4b453be18d7279320f7b2f025c10187)
if(NOT TARGET nlohmann_json::nlohmann_json)
  message(FATAL_ERROR "dist_c10d needs nlohmann/json 3.10 or later. Install it (in Debian, "
                      "nlohmann-json3-dev; in conda-forge, nlohmann_json), or add its prefix to "
                      "CMAKE_PREFIX_PATH.")
endif()
