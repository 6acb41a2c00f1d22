# The installed tree is lib/ and include/. The Python package holds the same two folders.

include(CMakePackageConfigHelpers)
set(_package_dir lib/cmake/EncodingOps)

# A wheel moves to other machines. There torch is at the top of a conda environment, or beside it.
if(ENCODING_OPS_WHEEL_PART)  # installed in encoding_ops/builds/NAME, beside the kernels
  set(_torch_hints [["${_encoding_ops_prefix}/../../../torch"]])
  set(_run_path $ORIGIN/../.. $ORIGIN/../../../../../.. $ORIGIN/../../../../torch/lib)
elseif(SKBUILD)
  set(_torch_hints [["${_encoding_ops_prefix}/../torch"]])
  set(_run_path $ORIGIN/../../../.. $ORIGIN/../../torch/lib)
else()
  set(_torch_hints "\"${Libtorch_PREFIX}\" \"\${_encoding_ops_prefix}/../torch\"")
  set(_run_path "${Libtorch_PREFIX}/lib" $ORIGIN)
endif()
set_target_properties(encoding_ops PROPERTIES INSTALL_RPATH "${_run_path}")

configure_package_config_file(cmake/EncodingOpsConfig.cmake.in EncodingOpsConfig.cmake
                              INSTALL_DESTINATION ${_package_dir})
write_basic_package_version_file(EncodingOpsConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

if(ENCODING_OPS_WITH_CUDA)
  set(_cuda "\"${CMAKE_CUDA_COMPILER_VERSION}\"")
  string(REPLACE " " "\", \"" _architectures "\"${ENCODING_OPS_ARCHITECTURES}\"")
else()
  set(_cuda null)
  set(_architectures "")
endif()
configure_file(cmake/build_info.json.in build_info.json @ONLY)

install(TARGETS encoding_ops LIBRARY DESTINATION lib)
install(FILES "${PROJECT_BINARY_DIR}/build_info.json" DESTINATION lib)
install(DIRECTORY ops/include/ "${PROJECT_BINARY_DIR}/ops/include/" DESTINATION include
        FILES_MATCHING PATTERN "*.h")
install(FILES cmake/FindLibtorch.cmake "${PROJECT_BINARY_DIR}/EncodingOpsConfig.cmake"
              "${PROJECT_BINARY_DIR}/EncodingOpsConfigVersion.cmake"
        DESTINATION ${_package_dir})
