# Options for every target of this project.

foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 20)  # Libtorch::cpu raises it if torch needs more
  set(CMAKE_${language}_STANDARD_REQUIRED ON)
  set(CMAKE_${language}_EXTENSIONS OFF)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${ENCODING_OPS_WERROR})
add_compile_definitions(_GLIBCXX_USE_CXX11_ABI=${Libtorch_CXX11_ABI})

# The hot loops are vectorised by hand, so -O3 would only lengthen the build. -Wpsabi warns about
# vectors passed between instruction sets, which instruction_set.h rules out.
add_compile_options(
  "$<$<CONFIG:Release>:$<$<COMPILE_LANGUAGE:CXX>:-O2>>"
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra;--threads=0>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all;-Wno-deprecated-gpu-targets>")

if(ENCODING_OPS_SANITIZE)
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    encoding_ops_stop("ENCODING_OPS_SANITIZE needs g++, but the compiler is ${CMAKE_CXX_COMPILER}.")
  endif()
  # GCC leaves float-cast-overflow out of `undefined`, and positions are cast to indices everywhere.
  # vptr would check torch's class hierarchies rather than our code.
  set(_sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize=vptr)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:${_sanitizers};-fno-sanitize-recover=all>"
    "$<$<COMPILE_LANGUAGE:CXX>:-Og;-g1;-fno-omit-frame-pointer>"
    # Checks as calls instead of inline code, which shortens the build.
    "$<$<COMPILE_LANGUAGE:CXX>:--param=asan-instrumentation-with-call-threshold=0>")
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(${_sanitizers})
endif()

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # ccache skips files that use a precompiled header unless it is given these two.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      "${CMAKE_COMMAND}" -E env CCACHE_SLOPPINESS=pch_defines,time_macros "${CCACHE_PROGRAM}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER "${CCACHE_PROGRAM}")
endif()
