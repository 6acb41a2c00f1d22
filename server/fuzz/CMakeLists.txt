# fuzz-requests, which is built only when it is named. It has its own copy of protocol/.

set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)

list(TRANSFORM protocol_sources PREPEND "${PROJECT_SOURCE_DIR}/")
add_library(sanitized_protocol OBJECT ${protocol_sources})
# As one file it compiles nlohmann/json once. The server's own entries serve clang-tidy.
set_target_properties(sanitized_protocol PROPERTIES UNITY_BUILD ON EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(sanitized_protocol PUBLIC "${PROJECT_SOURCE_DIR}")
target_compile_definitions(sanitized_protocol
  PUBLIC _GLIBCXX_ASSERTIONS PRIVATE ENCODING_SERVER_VERSION="${EncodingOps_VERSION}")
target_compile_options(sanitized_protocol PUBLIC -Wall -Wextra -O0 -g1 -UNDEBUG ${sanitizers})
target_link_options(sanitized_protocol PUBLIC ${sanitizers})
target_link_libraries(sanitized_protocol PUBLIC Libtorch::cpu nlohmann_json::nlohmann_json)

add_executable(fuzz-requests main.cpp mutator.cpp oracle.cpp)
target_link_libraries(fuzz-requests PRIVATE sanitized_protocol)
