# Finds the torch to build against, and checks that the C++ compiler can read its headers.

find_package(Libtorch QUIET)
if(NOT Libtorch_FOUND)
  encoding_ops_stop("${Libtorch_NOT_FOUND_MESSAGE}")
elseif(Libtorch_VERSION VERSION_LESS 2.6)
  encoding_ops_stop("torch 2.6 or newer is needed, but ${Libtorch_PREFIX} has ${Libtorch_VERSION}.")
endif()
message(STATUS "encoding-ops: torch ${Libtorch_VERSION} in ${Libtorch_PREFIX}")
string(REGEX MATCH "^([0-9]+)\\.([0-9]+)" _ "${Libtorch_VERSION}")
set(TORCH_MAJOR ${CMAKE_MATCH_1})
set(TORCH_MINOR ${CMAKE_MATCH_2})

set(_compiler "${CMAKE_CXX_COMPILER} (${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION})")
set(_oldest_GNU 11)
set(_oldest_Clang 16)
if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS "${_oldest_${CMAKE_CXX_COMPILER_ID}}")
  encoding_ops_stop("${_compiler} is too old. "
                    "Set CXX to g++ ${_oldest_GNU} or clang++ ${_oldest_Clang}, or a newer one.")
endif()

if(NOT ENCODING_OPS_CHECKED_TORCH STREQUAL "${Libtorch_PREFIX} ${Libtorch_VERSION}")
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  try_compile(_compiles
    SOURCE_FROM_CONTENT torch.cpp "#include <bit>\n#include <c10/core/ScalarType.h>\n"
    LINK_LIBRARIES Libtorch::cpu OUTPUT_VARIABLE _output NO_CACHE)
  unset(CMAKE_TRY_COMPILE_TARGET_TYPE)
  if(NOT _compiles)
    encoding_ops_first_error(_error "${_output}")
    encoding_ops_stop("${_compiler} cannot compile the headers of torch ${Libtorch_VERSION} "
                      "(${_error}). Set CXX to a newer compiler.")
  endif()
  set(ENCODING_OPS_CHECKED_TORCH "${Libtorch_PREFIX} ${Libtorch_VERSION}" CACHE INTERNAL "")
endif()
