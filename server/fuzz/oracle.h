// What must hold for any request at all.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace encoding_server::fuzz {

// Decodes the request, binds it to a model that returns its inputs, and encodes the response.
// Returns the reason if it is refused, as a client's mistake should be. Throws on any other
// outcome: another error, or a response that does not hold what the request did.
std::optional<std::string> refusal_of(std::string_view body, const std::string& json_length);

}  // namespace encoding_server::fuzz
