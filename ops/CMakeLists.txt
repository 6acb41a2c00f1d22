file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)

add_library(encoding_ops SHARED ${sources})
configure_file(include/encoding_ops/built_for.h.in include/encoding_ops/built_for.h @ONLY)
target_include_directories(encoding_ops PUBLIC include "${CMAKE_CURRENT_BINARY_DIR}/include")
target_include_directories(encoding_ops PRIVATE core/stand_ins)
target_link_libraries(encoding_ops PUBLIC Libtorch::cpu PRIVATE encoding_kernels ${CMAKE_DL_LIBS})
target_compile_definitions(encoding_ops PRIVATE
  AT_PER_OPERATOR_HEADERS
  ENCODING_OPS_VERSION="${PROJECT_VERSION}"
  $<$<BOOL:${ENCODING_OPS_WITH_CUDA}>:ENCODING_OPS_WITH_CUDA>)
# Error messages hold __FILE__, which must not give away this machine's folders.
target_compile_options(encoding_ops PRIVATE
  "-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=" "-fmacro-prefix-map=${Libtorch_PREFIX}/include/=")
target_precompile_headers(encoding_ops PRIVATE core/torch_headers.h)
# Our static CUDA runtime must not be confused with torch's.
target_link_options(encoding_ops PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)

# What the installed package offers under the same name.
add_library(encoding_ops_for_programs INTERFACE)
target_link_libraries(encoding_ops_for_programs INTERFACE
  "-Wl,--push-state,--no-as-needed,$<TARGET_FILE:encoding_ops>,--pop-state"
  encoding_ops Libtorch::runtime)
add_library(EncodingOps::encoding_ops ALIAS encoding_ops_for_programs)
