#include "fuzz/mutator.h"

#include <algorithm>
#include <string_view>

namespace encoding_server::fuzz {
namespace {

constexpr size_t kLongestText = 2000;

// clang-format off
constexpr std::string_view kNumbers[] = {
    "0", "1", "2", "3", "4", "6", "8", "-0", "-1", "0.5", "1.0", "127", "128", "-129", "255", "256",
    "32768", "65504", "65520", "2147483648", "4294967296", "4611686018427387904",
    "9223372036854775807", "9223372036854775808", "-9223372036854775808", "-9223372036854775809",
    "18446744073709551615", "18446744073709551616", "3.4e38", "1e39", "1e-400", "1e999"};
constexpr std::string_view kStrings[] = {
    R"("inputs")", R"("outputs")", R"("id")", R"("parameters")", R"("name")", R"("datatype")",
    R"("shape")", R"("data")", R"("binary_data")", R"("binary_data_size")",
    R"("binary_data_output")", R"("shared_memory_region")", R"("classification")",
    R"("BOOL")", R"("UINT8")", R"("INT8")", R"("INT16")", R"("INT32")", R"("INT64")", R"("FP16")",
    R"("BF16")", R"("FP32")", R"("FP64")", R"("BYTES")", R"("NaN")", R"("-Infinity")",
    R"("x")", R"("pairs")", R"("singles")", R"("INPUT__0")", R"("INPUT__2")",
    R"("")", R"("a\u0000b")", R"("\ud800")", R"("\u00e9\n")", R"("d\u0061ta")"};
constexpr std::string_view kOtherValues[] = {
    "null", "true", "false", "[]", "{}", "[[]]", "[[],[]]", "[0]", "[1,1]", R"({"data":[1]})",
    "[[[[[[[[[[[[[[[[0]]]]]]]]]]]]]]]]", "[1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1]",
    "[0,4294967296,4294967296]"};
// clang-format on

// Up to the end of the string, literal or whole container that starts there.
std::string_view value_at(std::string_view text, size_t start) {
  int depth = 0;
  bool is_in_string = false;
  size_t end = start;
  for (; end < text.size(); ++end) {
    const char next = text[end];
    if (next == '"') is_in_string = !is_in_string;
    if (is_in_string) continue;
    if (next == '[' || next == '{') ++depth;
    if (depth == 0 && std::string_view(",:]}").find(next) != std::string_view::npos) break;
    if (next == ']' || next == '}') --depth;
  }
  return text.substr(start, end - start);
}

// Where keys and values begin.
std::vector<size_t> value_starts(std::string_view text) {
  std::vector<size_t> starts{0};
  for (size_t i = 0; i < text.size(); ++i) {
    if (std::string_view("[{,:").find(text[i]) != std::string_view::npos) starts.push_back(i + 1);
  }
  return starts;
}

}  // namespace

std::vector<RawRequest> good_requests() {
  const auto with_x = [](const std::string& fields, const std::string& binary = "") {
    return RawRequest{R"({"inputs":[{"name":"x",)" + fields + "}]}", binary, {}};
  };
  return {
      with_x(R"("datatype":"FP32","shape":[2,2],"data":[1,-2.5,"NaN","Infinity"])"),
      with_x(R"("data":[[[1],[2]],[[3],[4]]],"shape":[2,2,1],"datatype":"INT8")"),
      with_x(R"("datatype":"BF16","shape":[],"data":[1],"parameters":null)"),
      with_x(R"("datatype":"INT64","shape":[2,0],"data":[[],[]])"),
      with_x(R"("datatype":"BOOL","shape":[2],"data":[true,false])"),
      with_x(R"("datatype":"BOOL","shape":[2],"parameters":{"binary_data_size":2})", "\1\1"),
      with_x(R"("datatype":"FP16","shape":[2],"data":null,"parameters":{"binary_data_size":4})",
             "abcd"),
      {R"({"id":"7","parameters":{"binary_data_output":true},"inputs":[)"
       R"({"name":"singles","datatype":"UINT8","shape":[1,2],"data":[0,255]},)"
       R"({"name":"x","datatype":"FP64","shape":[1],"parameters":{"binary_data_size":8}},)"
       R"({"name":"pairs","datatype":"INT16","shape":[3],"data":[1,2,3]}],)"
       R"("outputs":[{"name":"x","parameters":{"binary_data":false}},{"name":"pairs"}]})",
       "abcdefgh",
       {}},
  };
}

RawRequest Mutator::mutant_of(const std::vector<RawRequest>& requests) {
  RawRequest request = any_of(requests);
  do {
    switch (below(16)) {
      case 0:
        request.json_length = below(2) == 0 ? std::string(any_of(kNumbers))
                                            : std::to_string(below(request.body().size() + 2));
        break;
      case 1:
        change_bytes(request.binary);
        break;
      case 2:
      case 3:
        change_bytes(request.text);
        break;
      default:
        change_tokens(request.text, any_of(requests).text);
    }
    request.text.resize(std::min(request.text.size(), kLongestText));
  } while (below(3) == 0);
  return request;
}

// These mostly leave well-formed JSON.
void Mutator::change_tokens(std::string& text, const std::string& donor) {
  const size_t start = any_of(value_starts(text));
  const std::string old(value_at(text, start));
  const auto replace = [&](std::string_view value) { text.replace(start, old.size(), value); };
  switch (below(8)) {
    case 0:
      replace(any_of(kOtherValues));
      break;
    case 1:
      replace(value_at(donor, any_of(value_starts(donor))));
      break;
    case 2:
      replace("[" + old + "]");
      break;
    case 3:
      replace(old + "," + old);
      break;
    case 4:  // with the comma that follows
      text.erase(start, old.size() + 1);
      break;
    case 5:
      if (old.starts_with('{')) {
        const std::string key(any_of(kStrings));
        text.insert(start + 1, key + ":" + std::string(any_of(kOtherValues)) + ",");
        break;
      }
      [[fallthrough]];
    default:
      replace(old.starts_with('"') ? any_of(kStrings) : any_of(kNumbers));
  }
}

void Mutator::change_bytes(std::string& bytes) {
  const size_t place = below(bytes.size() + 1);
  const size_t removed = below(4) == 0 ? bytes.size() : below(3);
  const size_t added = below(3);
  bytes.replace(place, removed, added, static_cast<char>(below(2) == 0 ? below(3) : below(256)));
}

}  // namespace encoding_server::fuzz
