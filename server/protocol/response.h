// The bodies of the protocol's responses.
#pragma once

#include "http/message.h"
#include "protocol/request.h"

namespace encoding_server {

Reply server_metadata();

Reply model_metadata(const std::string& model_name, const Signature& signature);

struct ChosenOutput {
  size_t position;  // among the model's outputs
  Tensor tensor;
  bool is_binary;
};

// The outputs need no data yet. Throws a Refusal if one is not there, or they are too large.
std::vector<ChosenOutput> choose_outputs(const InferRequest& request,
                                         const std::vector<Tensor>& outputs, const Limits& limits);

Reply encode_response(const std::string& model_name, const InferRequest& request,
                      const std::vector<ChosenOutput>& outputs);

}  // namespace encoding_server
