# Settles ENCODING_OPS_WITH_CUDA, the CUDA compiler and the GPU architectures.

# The environment gives the defaults, because pip passes that on.
set(ENCODING_OPS_CUDA "$ENV{ENCODING_OPS_CUDA}" CACHE STRING "AUTO, ON, NATIVE, PORTABLE or OFF")
set(TORCH_CUDA_ARCH_LIST "$ENV{TORCH_CUDA_ARCH_LIST}" CACHE STRING "Such as 8.0;9.0+PTX")
set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}" CACHE STRING "Such as 80-real;90")

string(TOUPPER "${ENCODING_OPS_CUDA}" _mode)
if(_mode STREQUAL "")
  set(_mode AUTO)
elseif(NOT _mode MATCHES "^(AUTO|NATIVE|PORTABLE|ON|1|TRUE|YES|OFF|0|FALSE|NO)$")
  encoding_ops_stop("ENCODING_OPS_CUDA must be AUTO, ON, NATIVE, PORTABLE or OFF, "
                    "but is ${ENCODING_OPS_CUDA}.")
endif()

set(ENCODING_OPS_WITH_CUDA OFF)
if(NOT _mode)
  message(STATUS "encoding-ops: building for the CPU only, as asked")
  return()
endif()

set(_named_nvcc ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX})
set(_named_toolkit ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH})
if(_named_nvcc)
  list(GET _named_nvcc 0 _named_nvcc)
  find_program(_nvcc "${_named_nvcc}" NO_CACHE)
elseif(_named_toolkit)
  find_program(_nvcc nvcc HINTS ${_named_toolkit} PATH_SUFFIXES bin NO_CACHE)
else()
  find_program(_nvcc nvcc PATHS /usr/local/cuda/bin NO_CACHE)
endif()

if(NOT _nvcc)
  set(_remedy "Put nvcc on PATH, or set CUDACXX to it")
  foreach(_setting ENCODING_OPS_CUDA CMAKE_CUDA_ARCHITECTURES TORCH_CUDA_ARCH_LIST)
    string(TOUPPER "${${_setting}}" _value)
    if(_value AND NOT _value STREQUAL "AUTO")
      encoding_ops_stop("${_setting}=${${_setting}} asks for CUDA, but no nvcc was found. "
                        "${_remedy}. For the CPU only, set ENCODING_OPS_CUDA=OFF.")
    endif()
  endforeach()
  message(NOTICE "encoding-ops: no nvcc was found, so this build is for the CPU only. ${_remedy}.")
  return()
endif()

execute_process(COMMAND "${_nvcc}" --version OUTPUT_VARIABLE _output ERROR_QUIET)
string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" _ "${_output}")
set(ENCODING_OPS_TOOLKIT "${CMAKE_MATCH_1}")
# 12.0 has C++20, but silently drops the designated initializers that follow a skipped one.
if(NOT ENCODING_OPS_TOOLKIT VERSION_GREATER_EQUAL 12.1)
  encoding_ops_stop("${_nvcc} is not the nvcc of CUDA 12.1 or newer. Set CUDACXX to one that is; "
                    "it need not match torch's CUDA version. For the CPU only, set ENCODING_OPS_CUDA=OFF.")
endif()

include(CudaArchitectures)
execute_process(COMMAND "${_nvcc}" --list-gpu-code OUTPUT_VARIABLE _output)
string(REGEX MATCHALL "[0-9]+" _supported "${_output}")
encoding_ops_choose_architectures(CMAKE_CUDA_ARCHITECTURES ${_mode} "${_supported}")
encoding_ops_name_architectures(ENCODING_OPS_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")

# One host compiler for everything, unless nvcc is given its own.
set(_host ${CMAKE_CUDA_HOST_COMPILER} $ENV{CUDAHOSTCXX} "${CMAKE_CXX_COMPILER}")
list(GET _host 0 CMAKE_CUDA_HOST_COMPILER)

# If enable_language() met this failure, it would print pages.
if(NOT ENCODING_OPS_CHECKED_NVCC STREQUAL "${_nvcc} ${CMAKE_CUDA_HOST_COMPILER}")
  set(_probe "${PROJECT_BINARY_DIR}/CMakeFiles/probe.cu")
  file(WRITE "${_probe}" "#include <bit>\n__global__ void kernel() {}\n")
  separate_arguments(_flags UNIX_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
  execute_process(
    COMMAND "${_nvcc}" -ccbin "${CMAKE_CUDA_HOST_COMPILER}" -std=c++20 ${_flags} -c "${_probe}" -o "${_probe}.o"
    RESULT_VARIABLE _failed OUTPUT_VARIABLE _output ERROR_VARIABLE _output)
  if(_failed)
    encoding_ops_first_error(_error "${_output}")
    encoding_ops_stop("CUDA ${ENCODING_OPS_TOOLKIT} does not work with ${CMAKE_CUDA_HOST_COMPILER} "
                      "(${_error}). Set CUDAHOSTCXX to a compiler that it supports, or CUDACXX to "
                      "another nvcc.")
  endif()
  set(ENCODING_OPS_CHECKED_NVCC "${_nvcc} ${CMAKE_CUDA_HOST_COMPILER}" CACHE INTERNAL "")
endif()

set(CMAKE_CUDA_COMPILER "${_nvcc}" CACHE FILEPATH "nvcc")
# A static runtime frees the toolkit from having to match torch's.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's does not know that nvcc has C++20
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(ENCODING_OPS_WITH_CUDA ON)
message(STATUS "encoding-ops: CUDA ${ENCODING_OPS_TOOLKIT} for ${ENCODING_OPS_ARCHITECTURES}")
