#include "options.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cctype>
#include <iostream>
#include <vector>

#include "refusal.h"

namespace encoding_server {
namespace {

constexpr int64_t kMostBytes = int64_t{1} << 40;
constexpr int64_t kMostSeconds = 86400;
constexpr int64_t kMostWorkers = 32;  // torch has this many CUDA streams to hand out
constexpr size_t kLongestName = 255;

void add_model(Options& options, const std::string& text) {
  const size_t equals = text.find('=');
  require(equals != std::string::npos && equals > 0 && equals + 1 < text.size(),
          "--model must be NAME=PATH, but is '", text, "'");
  const std::string name = text.substr(0, equals);
  const auto fits_a_url = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.';
  };
  require(std::ranges::all_of(name, fits_a_url) && name.size() <= kLongestName,
          "a model's name may hold up to ", kLongestName,
          " letters, digits, '_', '-' and '.', but is '", name, "'");
  require(options.model_paths.emplace(name, text.substr(equals + 1)).second,
          "two models are named '", name, "'");
}

}  // namespace

std::optional<Options> parse_options(int argc, const char* const* argv) {
  Options options;
  Limits& limits = options.limits;
  std::vector<std::string> models;
  CLI::App app("", "encoding-server");
  app.footer("Serves models over HTTP, by the Open Inference Protocol (KServe v2).");
  app.get_formatter()->label("Usage", "usage");
  app.add_option("--model", models, "a TorchScript file or an AOTInductor package; repeat for more")
      ->option_text("NAME=PATH")
      ->allow_extra_args(false)
      ->required();
  const auto flag = [&](const char* name, const char* kind, auto& value, const char* help) {
    return app.add_option(name, value, concat(help, " [", value, "]"))
        ->option_text(kind)
        ->take_last();
  };
  const auto number = [&](const char* name, int64_t& value, int64_t least, int64_t most,
                          const char* help) {
    flag(name, "N", value, help)->check(CLI::Range(least, most));
  };
  flag("--device", "DEVICE", options.device, "cpu or cuda:N");
  flag("--host", "ADDRESS", options.host, "where to listen; there is no authentication");
  number("--port", options.port, 0, 65535, "0 takes a free one");
  number("--workers", options.workers, 1, kMostWorkers, "requests that run at once");
  number("--max-queue", limits.queue, 0, 512, "further requests that may be in progress");
  number("--max-body-bytes", limits.body_bytes, 1, kMostBytes, "of a request, decompressed");
  number("--max-tensor-bytes", limits.tensor_bytes, 1, kMostBytes, "of each input");
  number("--max-response-bytes", limits.response_bytes, 1, kMostBytes, "of a response's outputs");
  number("--max-nesting", limits.nesting, 4, 128, "of arrays and objects in the JSON");
  number("--transfer-timeout", limits.transfer_seconds, 1, kMostSeconds,
         "seconds for a request to arrive, and for its response to be read");
  number("--shutdown-timeout", limits.shutdown_seconds, 0, kMostSeconds,
         "seconds for the requests in flight to finish after SIGTERM");
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    std::cout << app.help();
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw Refusal(Status::kBadRequest, error.what());
  }
  require(!options.host.empty(), "--host needs a value");  // or it would listen everywhere
  for (const std::string& model : models) add_model(options, model);
  return options;
}

}  // namespace encoding_server
