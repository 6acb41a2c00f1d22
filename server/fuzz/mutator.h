// Makes requests that are nearly right, since random bytes would never get past the JSON parser.
#pragma once

#include <cstdint>
#include <optional>
#include <random>
#include <string>
#include <vector>

namespace encoding_server::fuzz {

struct RawRequest {
  std::string text;                        // JSON, or what is left of it
  std::string binary;                      // follows the text in the body
  std::optional<std::string> json_length;  // the header, if it is not to be the true one

  [[nodiscard]] std::string body() const { return text + binary; }
  [[nodiscard]] std::string header() const {
    return json_length.value_or(binary.empty() ? "" : std::to_string(text.size()));
  }
};

// Good requests, which between them use each part of the protocol.
std::vector<RawRequest> good_requests();

// One seed gives the same mutations with every compiler and standard library.
class Mutator {
 public:
  explicit Mutator(uint64_t seed) : random_(seed) {}

  // One of the requests with a few changes, which may borrow from the others.
  RawRequest mutant_of(const std::vector<RawRequest>& requests);

 private:
  size_t below(size_t count) { return count == 0 ? 0 : random_() % count; }

  template <typename Items>
  const auto& any_of(const Items& items) {
    return items[below(std::size(items))];
  }

  void change_tokens(std::string& text, const std::string& donor);
  void change_bytes(std::string& bytes);

  std::mt19937_64 random_;
};

}  // namespace encoding_server::fuzz
