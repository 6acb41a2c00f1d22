// The bodies of the protocol's responses.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "http/message.h"
#include "protocol/request.h"
#include "protocol/signature.h"

namespace encoding_server {

Reply server_metadata();

Reply model_metadata(const std::string& model_name, const Signature& signature);

// Throws a Refusal if the request names an output that is not there.
Reply encode_response(const std::string& model_name, const InferRequest& request,
                      const std::vector<Tensor>& outputs);

}  // namespace encoding_server
