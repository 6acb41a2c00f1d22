// The process's std::cout and std::cerr, to which torch and the models write as well.
#pragma once

#include <string>

namespace encoding_server {

// From now on, what nobody reads is dropped and counted. Call it before any thread starts.
void never_block_on_output();

// While it is set, what this thread prints goes there instead.
inline thread_local std::string* captured_output = nullptr;

}  // namespace encoding_server
