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
  kLengthRequired = 411,
  kTooLarge = 413,
  kUnsupportedMediaType = 415,
  kInternalError = 500,
  kUnavailable = 503,
};

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Ends a request. The client gets the status and the message.
class Refusal : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit Refusal(Status status, const Parts&... parts)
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

template <typename... Parts>
void require(bool condition, const Parts&... complaint) {
  if (!condition) throw Refusal(Status::kBadRequest, complaint...);
}

}  // namespace encoding_server
