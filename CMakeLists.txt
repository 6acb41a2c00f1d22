cmake_minimum_required(VERSION 3.25)
project(EncodingOps VERSION 0.1.0 LANGUAGES CXX)

option(ENCODING_OPS_BUILD_TESTS "Build the GoogleTest suite" OFF)
option(ENCODING_OPS_BUILD_EXAMPLES "Build the C++ example" OFF)
option(ENCODING_OPS_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(Diagnostics)
include(Torch)
include(Cuda)
include(CompilerOptions)

add_subdirectory(kernels)
add_subdirectory(ops)
include(Install)

if(ENCODING_OPS_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(ENCODING_OPS_BUILD_TESTS)
  enable_testing()
  add_subdirectory(cpp_tests)
endif()
