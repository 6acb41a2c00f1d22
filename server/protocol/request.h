// An inference request of the Open Inference Protocol, with its binary tensor extension.
#pragma once

#include <optional>

#include "options.h"
#include "protocol/signature.h"

namespace encoding_server {

struct RequestedOutput {
  std::string name;
  bool is_binary;
};

struct InferRequest {
  std::optional<std::string> id;
  std::vector<Tensor> inputs;
  std::vector<RequestedOutput> outputs;  // none stands for all
  bool wants_binary = false;             // the default for each output
};

// `json_length` is the header Inference-Header-Content-Length, or empty. Binary inputs point into
// `body`. Throws a Refusal.
InferRequest decode_request(std::string_view body, const std::string& json_length,
                            const Signature& signature, const Limits& limits);

}  // namespace encoding_server
