# No torch here: neither its headers nor its libraries.
file(GLOB sources CONFIGURE_DEPENDS */*_cpu.cpp)
if(ENCODING_OPS_WITH_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS */*_cuda.cu)
  set_source_files_properties(core/errors_cuda.cu PROPERTIES
    COMPILE_DEFINITIONS ENCODING_OPS_ARCHITECTURES="${ENCODING_OPS_ARCHITECTURES}")
endif()

# Fused multiply-adds would make the CPU and the GPU disagree on overlaps near a threshold.
set_source_files_properties(detection/nms_cpu.cpp detection/soft_nms_cpu.cpp
  detection/matching_cpu.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
set_source_files_properties(detection/nms_cuda.cu detection/matching_cuda.cu PROPERTIES
  COMPILE_OPTIONS --fmad=false)

add_library(encoding_kernels ${ENCODING_OPS_KERNELS_TYPE} ${sources} ${cuda_sources})
if(NOT ENCODING_OPS_CPU_DISPATCH)
  target_compile_definitions(encoding_kernels PUBLIC ENCODING_OPS_NO_CPU_DISPATCH)
endif()
target_include_directories(encoding_kernels PUBLIC "${PROJECT_SOURCE_DIR}")
