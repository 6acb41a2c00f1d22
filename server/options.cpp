#include "options.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <string_view>

#include "refusal.h"

namespace encoding_server {
namespace {

constexpr int64_t kMostBytes = int64_t{1} << 40;
constexpr size_t kLongestName = 255;
constexpr int64_t kMostWorkers = 32;  // torch has this many CUDA streams to hand out

struct NumberFlag {
  std::string_view name;
  int64_t* value;
  int64_t least;
  int64_t most;
};

template <typename... Parts>
void expect(bool condition, const Parts&... complaint) {
  if (!condition) throw std::invalid_argument(concat(complaint...));
}

void set_number(const NumberFlag& flag, const std::string& text) {
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, *flag.value);
  expect(
      error == std::errc() && stop == end && *flag.value >= flag.least && *flag.value <= flag.most,
      flag.name, " must be a whole number from ", flag.least, " to ", flag.most, ", but is '", text,
      "'");
}

void add_model(Options& options, const std::string& text) {
  const size_t equals = text.find('=');
  expect(equals != std::string::npos && equals > 0 && equals + 1 < text.size(),
         "--model must be NAME=PATH, but is '", text, "'");
  const std::string name = text.substr(0, equals);
  const auto fits_a_url = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.';
  };
  expect(std::ranges::all_of(name, fits_a_url) && name.size() <= kLongestName,
         "a model's name may hold up to ", kLongestName,
         " letters, digits, '_', '-' and '.', but is '", name, "'");
  expect(options.model_paths.emplace(name, text.substr(equals + 1)).second,
         "two models are named '", name, "'");
}

void set_flag(Options& options, const std::string& name, const std::string& value) {
  const std::array<NumberFlag, 6> numbers{{
      {"--port", &options.port, 0, 65535},
      {"--workers", &options.workers, 1, kMostWorkers},
      {"--max-body-bytes", &options.limits.body_bytes, 1, kMostBytes},
      {"--max-tensor-bytes", &options.limits.tensor_bytes, 1, kMostBytes},
      {"--max-nesting", &options.limits.nesting, 4, 128},
      {"--max-queue", &options.limits.queue, 0, 512},
  }};
  const auto* const number = std::ranges::find(numbers, name, &NumberFlag::name);
  if (number != numbers.end()) {
    set_number(*number, value);
  } else if (name == "--model") {
    add_model(options, value);
  } else {
    expect(name == "--device" || name == "--host", "unknown argument '", name, "'");
    expect(!value.empty(), name, " needs a value");
    (name == "--device" ? options.device : options.host) = value;
  }
}

}  // namespace

Options parse_options(std::span<char* const> arguments) {
  Options options;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string word = arguments[i];
    if (word == "--help" || word == "-h") {
      options.help = true;
      return options;
    }
    if (const size_t equals = word.find('='); equals != std::string::npos) {
      set_flag(options, word.substr(0, equals), word.substr(equals + 1));
    } else {
      ++i;
      set_flag(options, word, i < arguments.size() ? arguments[i] : "");
    }
  }
  expect(!options.model_paths.empty(), "give at least one --model NAME=PATH");
  return options;
}

std::string usage() {
  const Options defaults;
  const auto line = [](const char* text, const auto& value) {
    return concat("  ", text, " [", value, "]\n");
  };
  return concat(
      "usage: encoding-server --model NAME=PATH [--model ...] [OPTION...]\n\n"
      "Serves models over HTTP, by the Open Inference Protocol (KServe v2).\n\n"
      "  --model NAME=PATH     a TorchScript file, or an AOTInductor package ending in .pt2\n",
      line("--device DEVICE       cpu or cuda:N", defaults.device),
      line("--host ADDRESS        where to listen; there is no authentication", defaults.host),
      line("--port N              0 takes a free one", defaults.port),
      line("--workers N           requests that run at once", defaults.workers),
      line("--max-queue N         further requests that may wait", defaults.limits.queue),
      line("--max-body-bytes N    of a request, after decompression", defaults.limits.body_bytes),
      line("--max-tensor-bytes N  of each input", defaults.limits.tensor_bytes),
      line("--max-nesting N       of arrays and objects in the JSON", defaults.limits.nesting),
      "  --help                print this\n");
}

}  // namespace encoding_server
