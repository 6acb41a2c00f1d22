// One request and its response.
#pragma once

#include <httplib.h>

#include <cstdint>

#include "http/message.h"

namespace encoding_server {

// Fills in the response, and logs it. Only a POST has a `reader`. Returns whether the request was
// read to its end, so that the connection can take another.
bool answer_request(const httplib::Request& request, httplib::Response& response,
                    const httplib::ContentReader* reader, const Handler& handler,
                    uint64_t max_body_bytes);

// Completes and logs the response to a request that cpp-httplib could not parse.
void explain_bad_http(const httplib::Request& request, httplib::Response& response);

}  // namespace encoding_server
