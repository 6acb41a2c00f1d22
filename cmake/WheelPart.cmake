# One part of the release wheel, as scripts/wheel builds it: the kernels as a library of their own,
# or a libencoding_ops.so for one torch that links that library.

# The compiler's libstdc++ is newer than that of the systems that the wheel is for. So the old one is
# linked, and the few functions that it lacks come from the new one's archive. Both precede torch,
# since some of its builds export those functions and others do not.
link_libraries("${ENCODING_OPS_OLD_LIBSTDCXX}" -l:libstdc++.a)
add_link_options(LINKER:--no-undefined,--exclude-libs,ALL,--as-needed,--enable-new-dtags)

# A process may hold two releases, and the loader tells libraries apart by name.
set(_kernels_name encoding_kernels-${PROJECT_VERSION})

if(ENCODING_OPS_WHEEL_PART STREQUAL "kernels")
  # Either will do, since no launcher takes or returns a type that differs between the two.
  set(Libtorch_CXX11_ABI 1)
  include(Cuda)
  include(CompilerOptions)
  # kernels.map chooses what is exported, which it can do only among visible symbols.
  set(CMAKE_CXX_VISIBILITY_PRESET default)
  set(CMAKE_CUDA_VISIBILITY_PRESET default)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>")
  set(ENCODING_OPS_KERNELS_TYPE SHARED)
  add_subdirectory(kernels)
  set_target_properties(encoding_kernels PROPERTIES OUTPUT_NAME ${_kernels_name} LINKER_LANGUAGE CXX)
  target_link_options(encoding_kernels PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/kernels.map,-Bsymbolic")
  target_link_libraries(encoding_kernels PRIVATE ${CMAKE_DL_LIBS})
  install(TARGETS encoding_kernels LIBRARY DESTINATION .)

  # What the other parts need to know of this one.
  file(CONFIGURE OUTPUT kernels.cmake @ONLY CONTENT [[
set(ENCODING_OPS_WITH_CUDA @ENCODING_OPS_WITH_CUDA@)
set(CMAKE_CUDA_COMPILER_VERSION @CMAKE_CUDA_COMPILER_VERSION@)
set(ENCODING_OPS_ARCHITECTURES "@ENCODING_OPS_ARCHITECTURES@")
]])
else()
  include(Torch)
  include("${ENCODING_OPS_KERNELS_BUILD}/kernels.cmake")
  include(CompilerOptions)
  add_library(encoding_kernels SHARED IMPORTED)
  set_target_properties(encoding_kernels PROPERTIES
    IMPORTED_LOCATION "${ENCODING_OPS_KERNELS_BUILD}/kernels/lib${_kernels_name}.so"
    INTERFACE_INCLUDE_DIRECTORIES "${PROJECT_SOURCE_DIR}")
  add_subdirectory(ops)
  include(Install)
endif()
