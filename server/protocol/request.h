// An inference request of the Open Inference Protocol, with its binary tensor extension.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "options.h"
#include "protocol/tensor.h"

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

// `json_length` is the header Inference-Header-Content-Length, or empty. Throws a Refusal.
InferRequest decode_request(std::string_view body, const std::string& json_length,
                            const Limits& limits);

}  // namespace encoding_server
