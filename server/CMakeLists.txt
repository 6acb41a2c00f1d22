# A project of its own, which finds the installed library as any other would.
cmake_minimum_required(VERSION 3.25)
project(EncodingServer LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(EncodingOps REQUIRED)
find_package(CLI11 2.1 REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(Zip REQUIRED IMPORTED_TARGET libzip)
include(Httplib.cmake)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
set(protocol_sources
  protocol/json_scan.cpp protocol/request.cpp protocol/response.cpp protocol/signature.cpp)
add_executable(encoding-server
  main.cpp log.cpp options.cpp service.cpp
  http/connection.cpp http/exchange.cpp http/listener.cpp
  ${protocol_sources}
  runtime/archive.cpp runtime/hardware.cpp runtime/isolated_forward.cpp runtime/operator_errors.cpp
  runtime/package_model.cpp runtime/script_model.cpp runtime/torchvision_operators.cpp
  runtime/workers.cpp)
target_include_directories(encoding-server PRIVATE .)
target_compile_definitions(encoding-server PRIVATE ENCODING_SERVER_VERSION="${EncodingOps_VERSION}")
target_compile_options(encoding-server PRIVATE $<$<CONFIG:Release>:-O2>)
target_link_libraries(encoding-server PRIVATE
  EncodingOps::encoding_ops CLI11::CLI11 httplib::httplib nlohmann_json::nlohmann_json
  PkgConfig::Zip Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(encoding-server PRIVATE
  LINKER:--export-dynamic-symbol=aoti_torch_proxy_executor_call_function)

set_target_properties(encoding-server PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS encoding-server)

add_subdirectory(fuzz EXCLUDE_FROM_ALL)
