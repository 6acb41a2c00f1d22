// Reads a request's JSON without holding its tensors' elements, which as JSON values would take
// many times the size of the text. The first pass gives all that is needed to check and allocate
// the tensors, and the second fills them.
#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace encoding_server {

using ElementSink = std::function<void(size_t input, const nlohmann::json& element)>;

// Returns the document, with each input's "data" replaced by the shape of its nested arrays. The
// sink, if there is one, gets the elements in order.
nlohmann::json scan_json(std::string_view text, int64_t max_nesting, const ElementSink& sink = {});

}  // namespace encoding_server
