# Finds torch's headers and libraries, and defines
#   Libtorch::cpu      torch_cpu and c10, with the libstdc++ ABI that they were built for
#   Libtorch::runtime  the same for programs: it also keeps torch_cuda linked, where that exists
#
# It looks in Libtorch_ROOT, or else asks Python for its torch. torch's own package file is no use
# here: it demands the CUDA toolkit that torch was built with and overrides our CUDA flags.

if(NOT Libtorch_ROOT)
  find_package(Python COMPONENTS Interpreter QUIET)
  if(Python_FOUND)
    # -I looks past pip's build isolation, at the environment that we are being installed into.
    foreach(flags "-c" "-I;-c")
      execute_process(
        COMMAND "${Python_EXECUTABLE}" ${flags}
                "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
        OUTPUT_VARIABLE Libtorch_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
      if(Libtorch_ROOT)
        break()
      endif()
    endforeach()
  endif()
endif()

# Conda keeps headers and libraries at the top of the environment, four levels above the package.
set(_roots "${Libtorch_ROOT}" "${Libtorch_ROOT}/../../../..")
find_path(Libtorch_INCLUDE_DIR torch/library.h HINTS ${_roots} PATH_SUFFIXES include NO_CACHE)
foreach(_name torch_cpu c10 torch_cuda)
  find_library(Libtorch_${_name} ${_name} HINTS ${_roots} PATH_SUFFIXES lib NO_CACHE)
endforeach()

if(EXISTS "${Libtorch_INCLUDE_DIR}/torch/headeronly/version.h")
  file(READ "${Libtorch_INCLUDE_DIR}/torch/headeronly/version.h" _header)
  string(REGEX MATCH "\"([0-9]+\\.[0-9]+\\.[0-9]+)" _ "${_header}")
  set(Libtorch_VERSION "${CMAKE_MATCH_1}")
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(Libtorch
  REQUIRED_VARS Libtorch_torch_cpu Libtorch_c10 Libtorch_INCLUDE_DIR Libtorch_VERSION
  VERSION_VAR Libtorch_VERSION
  REASON_FAILURE_MESSAGE "Install torch 2.10 or newer, or set Libtorch_ROOT to a libtorch folder.")

if(Libtorch_FOUND AND NOT TARGET Libtorch::cpu)
  # Only the new ABI puts this tag into the names of functions that take a std::string.
  file(STRINGS "${Libtorch_c10}" _new_abi REGEX "^_ZN3c10.*__cxx11" LIMIT_COUNT 1)
  if(_new_abi)
    set(Libtorch_CXX11_ABI 1)
  else()
    set(Libtorch_CXX11_ABI 0)
  endif()

  add_library(Libtorch::cpu INTERFACE IMPORTED)
  target_include_directories(Libtorch::cpu INTERFACE
    "${Libtorch_INCLUDE_DIR}" "${Libtorch_INCLUDE_DIR}/torch/csrc/api/include")
  target_compile_definitions(Libtorch::cpu INTERFACE _GLIBCXX_USE_CXX11_ABI=${Libtorch_CXX11_ABI})
  target_compile_features(Libtorch::cpu INTERFACE cxx_std_20)
  target_link_libraries(Libtorch::cpu INTERFACE "${Libtorch_torch_cpu}" "${Libtorch_c10}")

  add_library(Libtorch::runtime INTERFACE IMPORTED)
  target_link_libraries(Libtorch::runtime INTERFACE Libtorch::cpu)
  if(Libtorch_torch_cuda)
    target_link_libraries(Libtorch::runtime INTERFACE
      "-Wl,--push-state,--no-as-needed,${Libtorch_torch_cuda},--pop-state")
  endif()
endif()
