// The command line.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>

namespace encoding_server {

struct Limits {
  int64_t body_bytes = int64_t{64} << 20;
  int64_t tensor_bytes = int64_t{64} << 20;
  int64_t nesting = 16;
  int64_t queue = 64;
};

struct Options {
  std::map<std::string, std::string> model_paths;  // by name
  std::string device = "cpu";
  std::string host = "127.0.0.1";
  int64_t port = 8000;
  int64_t workers = 4;
  Limits limits;
  bool help = false;
};

// Throws std::invalid_argument.
Options parse_options(std::span<char* const> arguments);

std::string usage();

}  // namespace encoding_server
