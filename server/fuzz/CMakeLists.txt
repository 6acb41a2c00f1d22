# fuzz-requests, which is built only when it is named, and needs clang for libFuzzer.

list(TRANSFORM protocol_sources PREPEND "${PROJECT_SOURCE_DIR}/")
add_executable(fuzz-requests fuzz_requests.cpp ${protocol_sources})
# As one file it compiles nlohmann/json once. The server's own entries serve clang-tidy.
set_target_properties(fuzz-requests PROPERTIES UNITY_BUILD ON EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(fuzz-requests PRIVATE "${PROJECT_SOURCE_DIR}")
target_compile_definitions(fuzz-requests PRIVATE _GLIBCXX_ASSERTIONS ENCODING_SERVER_VERSION="")
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(fuzz-requests PRIVATE -O0 -g1 -UNDEBUG ${sanitizers})
target_link_libraries(fuzz-requests PRIVATE Libtorch::cpu nlohmann_json::nlohmann_json ${sanitizers})
