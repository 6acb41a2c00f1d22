if(Libtorch_CXX11_ABI)
  find_package(GTest REQUIRED)
else()  # the system's binaries have the new ABI
  find_path(GTEST_SOURCE_DIR googletest/src/gtest-all.cc PATHS /usr/src/googletest REQUIRED)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  add_subdirectory("${GTEST_SOURCE_DIR}" googletest EXCLUDE_FROM_ALL SYSTEM)
endif()
include(GoogleTest)

# The kernels' shared host and device logic, tested without torch.
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*_test.cpp)
add_executable(kernel_tests ${kernel_sources})
target_include_directories(kernel_tests PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(kernel_tests PRIVATE GTest::gtest_main)
gtest_discover_tests(kernel_tests DISCOVERY_MODE PRE_TEST)

# The library as a C++ program uses it.
file(GLOB operator_sources CONFIGURE_DEPENDS ops/*_test.cpp)
add_executable(operator_tests ${operator_sources})
target_link_libraries(operator_tests PRIVATE EncodingOps::encoding_ops GTest::gtest_main)
target_precompile_headers(operator_tests PRIVATE <ATen/ATen.h> <gtest/gtest.h>)
target_compile_options(operator_tests PRIVATE -O0)  # it only calls libraries
gtest_discover_tests(operator_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 120
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
if(ENCODING_OPS_WITH_CUDA)
  target_compile_definitions(operator_tests PRIVATE ENCODING_OPS_WITH_CUDA)
endif()

# pytest builds these itself. They are compiled here too, for the warnings and clang-tidy.
set(programs "${PROJECT_SOURCE_DIR}/py_tests/install/programs")
file(GLOB program_sources CONFIGURE_DEPENDS "${programs}/*.cpp")
if(ENCODING_OPS_WITH_CUDA)
  list(APPEND program_sources "${programs}/launch.cu")
endif()
add_library(test_programs OBJECT ${program_sources})
target_include_directories(test_programs PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(test_programs PRIVATE encoding_ops)
