#pragma once

#include <algorithm>
#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace encoding_server {

enum class Status : uint16_t {
  kOk = 200,
  kBadRequest = 400,
  kNotFound = 404,
  kMethodNotAllowed = 405,
  kTimeout = 408,
  kLengthRequired = 411,
  kTooLarge = 413,
  kUnsupportedMediaType = 415,
  kClientLeft = 499,  // as nginx logs it
  kInternalError = 500,
  kUnavailable = 503,
};

std::string concat(const auto&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Input that the server will not take. If it is a request, the client gets the status and message.
class Refusal : public std::runtime_error {
 public:
  explicit Refusal(Status status, const auto&... parts)
      : std::runtime_error(without_zero_bytes(concat(parts...))), status_(status) {}

  [[nodiscard]] Status status() const { return status_; }

 private:
  // A message may quote the request, and what() would end at one.
  static std::string without_zero_bytes(std::string message) {
    std::ranges::replace(message, '\0', ' ');
    return message;
  }

  Status status_;
};

void require(bool condition, Status status, const auto&... complaint) {
  if (!condition) throw Refusal(status, complaint...);
}

void require(bool condition, const auto&... complaint) {
  require(condition, Status::kBadRequest, complaint...);
}

}  // namespace encoding_server
