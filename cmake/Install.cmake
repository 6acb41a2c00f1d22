# The installed tree is lib/ and include/. The Python package holds the same two folders.

include(CMakePackageConfigHelpers)
set(_package_dir lib/cmake/EncodingOps)

configure_package_config_file(cmake/EncodingOpsConfig.cmake.in EncodingOpsConfig.cmake
                              INSTALL_DESTINATION ${_package_dir})
write_basic_package_version_file(EncodingOpsConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

if(ENCODING_OPS_WITH_CUDA)
  set(_cuda "\"${CMAKE_CUDA_COMPILER_VERSION}\"")
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE ".+" "\"\\0\"" OUTPUT_VARIABLE _architectures)
  list(JOIN _architectures ", " _architectures)
else()
  set(_cuda null)
  set(_architectures "")
endif()
configure_file(cmake/build_info.json.in build_info.json @ONLY)

install(TARGETS encoding_ops LIBRARY DESTINATION lib)
install(FILES "${PROJECT_BINARY_DIR}/build_info.json" DESTINATION lib)
install(DIRECTORY ops/include/ DESTINATION include)
install(FILES cmake/FindLibtorch.cmake "${PROJECT_BINARY_DIR}/EncodingOpsConfig.cmake"
              "${PROJECT_BINARY_DIR}/EncodingOpsConfigVersion.cmake"
        DESTINATION ${_package_dir})
