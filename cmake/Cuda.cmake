# Settles ENCODING_OPS_WITH_CUDA and the GPU architectures.

set(ENCODING_OPS_WITH_CUDA OFF)
if(ENCODING_OPS_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(ENCODING_OPS_WITH_CUDA ON)
  else()
    unset(CMAKE_CUDA_COMPILER CACHE)  # so that a toolkit installed later is found
    if(NOT ENCODING_OPS_CUDA STREQUAL "AUTO")
      message(FATAL_ERROR "ENCODING_OPS_CUDA is on, but no working nvcc was found. Put it on PATH or set CUDACXX.")
    endif()
  endif()
endif()

if(NOT ENCODING_OPS_WITH_CUDA)
  message(STATUS "encoding-ops: building for the CPU only")
  return()
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE _capabilities RESULT_VARIABLE _failed ERROR_QUIET)
  if(_failed)
    set(_architectures 75-real 80-real 90)  # the last with PTX, for newer GPUs
  else()
    string(REPLACE "." "" _capabilities "${_capabilities}")
    string(REGEX MATCHALL "[0-9]+" _architectures "${_capabilities}")
    list(REMOVE_DUPLICATES _architectures)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES "${_architectures}" CACHE STRING "GPU architectures")
endif()

# A static runtime frees the toolkit from having to match torch's.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's does not know that nvcc has C++20
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
message(STATUS "encoding-ops: CUDA ${CMAKE_CUDA_COMPILER_VERSION} for ${CMAKE_CUDA_ARCHITECTURES}")
