// The command line.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace encoding_server {

struct Limits {
  int64_t body_bytes = int64_t{64} << 20;
  int64_t tensor_bytes = int64_t{64} << 20;
  int64_t response_bytes = int64_t{256} << 20;
  int64_t nesting = 16;
  int64_t queue = 64;
  int64_t transfer_seconds = 30;
  int64_t shutdown_seconds = 20;  // Kubernetes kills after 30
};

struct Options {
  std::map<std::string, std::string> model_paths;  // by name
  std::string device = "cpu";
  std::string host = "127.0.0.1";
  int64_t port = 8000;
  int64_t workers = 4;
  Limits limits;
};

// Empty once it has printed the help. Throws a Refusal.
std::optional<Options> parse_options(int argc, const char* const* argv);

}  // namespace encoding_server
