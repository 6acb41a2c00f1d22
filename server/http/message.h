#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace encoding_server {

// The protocol's header for the length of the JSON, where binary tensors follow it.
inline constexpr auto kJsonLengthHeader = "Inference-Header-Content-Length";

struct Call {
  bool is_post = false;  // or else a GET
  std::string path;
  std::string json_length;  // that header, or empty
  // Nothing is read or allocated before this is called. It may throw a Refusal.
  std::function<std::string()> read_body;
  std::function<bool()> has_client_left;
};

struct Reply {
  std::string body;
  std::optional<size_t> json_length = std::nullopt;
  std::shared_ptr<void> place = nullptr;  // in the queue, kept until the body has been sent
};

// May throw a Refusal.
using Handler = std::function<Reply(const Call&)>;

}  // namespace encoding_server
