// Reads a request's JSON without holding its tensors' elements, which as JSON values would take
// many times the size of the text. The first pass gives all that is needed to check and allocate
// the tensors, and the second fills them.
#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace encoding_server {

// The document, with each input's "data" replaced by the shape of its nested arrays.
nlohmann::json outline_of(std::string_view text, int64_t max_nesting);

using ElementSink = std::function<void(size_t input, const nlohmann::json& element)>;

// Passes on the elements of each input's "data", in order.
void for_each_element(std::string_view text, int64_t max_nesting, const ElementSink& sink);

}  // namespace encoding_server
