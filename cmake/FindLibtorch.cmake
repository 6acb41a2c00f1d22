# Finds torch's headers and libraries, and defines
#   Libtorch::cpu      torch_cpu and c10, with the C++ standard and libstdc++ ABI that they need
#   Libtorch::runtime  the same for programs: it also keeps libtorch and torch_cuda linked
#   Libtorch_PREFIX, Libtorch_VERSION, Libtorch_CXX11_ABI, Libtorch_CXX_STANDARD
#
# If Libtorch_ROOT is set it looks only there. torch's own package file is no use here: it demands
# the CUDA toolkit that torch was built with, and overrides our CUDA flags.

# Sets Libtorch_PREFIX to the first of the folders that holds torch.
function(_libtorch_search)
  foreach(folder IN LISTS ARGN)
    get_filename_component(folder "${folder}" ABSOLUTE)
    # torch.utils.cmake_prefix_path and Torch_DIR lie inside the folder.
    string(REGEX REPLACE "/share/cmake(/Torch)?/*$" "" folder "${folder}")
    # Conda keeps headers and libraries at the top of the environment.
    string(REGEX REPLACE "/lib/python[^/]+/site-packages/torch/*$" "" environment "${folder}")
    # Through a link to one of them, the linker would not find what that library needs.
    if(IS_SYMLINK "${folder}/lib/libtorch_cpu.so")
      set(folder "${environment}" "${folder}")
    endif()
    foreach(prefix IN LISTS folder environment)
      if(EXISTS "${prefix}/include/torch/library.h" AND EXISTS "${prefix}/lib/libtorch_cpu.so")
        set(Libtorch_PREFIX "${prefix}" PARENT_SCOPE)
        return()
      endif()
    endforeach()
  endforeach()
endfunction()

# Sets Libtorch_PREFIX to the torch of the Python that CMake finds, if it has one.
function(_libtorch_ask_python)
  find_package(Python COMPONENTS Interpreter QUIET)
  if(Python_FOUND)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    _libtorch_search("${folder}")
    set(Libtorch_PREFIX "${Libtorch_PREFIX}" PARENT_SCOPE)
  endif()
endfunction()

# From what the user has said most directly, to guesses.
function(_libtorch_locate)
  set(Libtorch_PREFIX "")
  if(NOT Libtorch_ROOT)
    set(Libtorch_ROOT "$ENV{Libtorch_ROOT}")
  endif()
  if(Libtorch_ROOT)
    _libtorch_search("${Libtorch_ROOT}")
    set(problem "Libtorch_ROOT is ${Libtorch_ROOT}, which has no torch headers and libraries.")
  else()
    _libtorch_search(${Torch_DIR} ${CMAKE_PREFIX_PATH})
    if(NOT Libtorch_PREFIX AND Python_EXECUTABLE)
      _libtorch_ask_python()
    endif()
    if(NOT Libtorch_PREFIX)
      string(REPLACE ":" ";" from_environment "$ENV{CMAKE_PREFIX_PATH}")
      _libtorch_search(${Libtorch_HINTS} ${from_environment})
    endif()
    if(NOT Libtorch_PREFIX AND NOT Python_EXECUTABLE)
      _libtorch_ask_python()
    endif()
    set(problem "No torch was found. Install it, or set Libtorch_ROOT to a libtorch folder.")
  endif()
  set(Libtorch_PREFIX "${Libtorch_PREFIX}" PARENT_SCOPE)
  set(Libtorch_NOT_FOUND_MESSAGE "${problem}" PARENT_SCOPE)
endfunction()

function(_libtorch_describe)
  # In newer releases the first header only includes the second.
  file(GLOB headers "${Libtorch_PREFIX}/include/torch/csrc/api/include/torch/version.h"
                    "${Libtorch_PREFIX}/include/torch/headeronly/version.h")
  foreach(header IN LISTS headers)
    file(READ "${header}" text)
    if(text MATCHES "\"([0-9]+\\.[0-9]+\\.[0-9]+)")
      set(Libtorch_VERSION "${CMAKE_MATCH_1}" PARENT_SCOPE)
    endif()
  endforeach()

  # Only the new ABI puts this tag into the names of functions that take a std::string.
  file(STRINGS "${Libtorch_PREFIX}/lib/libc10.so" tagged REGEX "^_ZN3c10.*__cxx11" LIMIT_COUNT 1)
  list(LENGTH tagged is_new_abi)
  set(Libtorch_CXX11_ABI ${is_new_abi} PARENT_SCOPE)

  set(standard 20)
  if(EXISTS "${Libtorch_PREFIX}/share/cmake/Torch/TorchConfig.cmake")
    file(READ "${Libtorch_PREFIX}/share/cmake/Torch/TorchConfig.cmake" text)
    if(text MATCHES "(CXX_STANDARD |cxx_std_)(2[0-9])")
      set(standard ${CMAKE_MATCH_2})
    endif()
  endif()
  set(Libtorch_CXX_STANDARD ${standard} PARENT_SCOPE)
endfunction()

_libtorch_locate()
if(Libtorch_PREFIX)
  _libtorch_describe()
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(Libtorch
  REQUIRED_VARS Libtorch_PREFIX Libtorch_VERSION
  VERSION_VAR Libtorch_VERSION
  REASON_FAILURE_MESSAGE "${Libtorch_NOT_FOUND_MESSAGE}")

if(Libtorch_FOUND AND NOT TARGET Libtorch::cpu)
  add_library(Libtorch::cpu INTERFACE IMPORTED)
  target_include_directories(Libtorch::cpu INTERFACE
    "${Libtorch_PREFIX}/include" "${Libtorch_PREFIX}/include/torch/csrc/api/include")
  target_compile_definitions(Libtorch::cpu INTERFACE _GLIBCXX_USE_CXX11_ABI=${Libtorch_CXX11_ABI})
  target_compile_features(Libtorch::cpu INTERFACE cxx_std_${Libtorch_CXX_STANDARD})
  target_link_libraries(Libtorch::cpu INTERFACE
    "${Libtorch_PREFIX}/lib/libtorch_cpu.so" "${Libtorch_PREFIX}/lib/libc10.so")

  add_library(Libtorch::runtime INTERFACE IMPORTED)
  target_link_libraries(Libtorch::runtime INTERFACE Libtorch::cpu)
  if(EXISTS "${Libtorch_PREFIX}/lib/libstdc++.so.6")  # conda's, which may be newer than the compiler's
    target_link_libraries(Libtorch::runtime INTERFACE "${Libtorch_PREFIX}/lib/libstdc++.so.6")
  endif()
  # An AOTInductor package needs libtorch.so, and has no run path by which to find it.
  foreach(_libtorch_file libtorch.so libtorch_cuda.so)
    if(EXISTS "${Libtorch_PREFIX}/lib/${_libtorch_file}")
      target_link_libraries(Libtorch::runtime INTERFACE
        "-Wl,--push-state,--no-as-needed,${Libtorch_PREFIX}/lib/${_libtorch_file},--pop-state")
    endif()
  endforeach()
endif()
