#include "http/exchange.h"

#include <chrono>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "http/request_log.h"
#include "refusal.h"

namespace encoding_server {
namespace {

constexpr size_t kLongestError = 1000;  // it may quote the request

uint64_t declared_bytes(const httplib::Request& request) {
  return std::strtoull(request.get_header_value("Content-Length").c_str(), nullptr, 10);
}

bool has_body(const httplib::Request& request) {
  return declared_bytes(request) > 0 || request.has_header("Transfer-Encoding");
}

std::string read_body(const httplib::Request& request, const httplib::ContentReader& reader,
                      uint64_t max_bytes) {
  if (!has_body(request)) throw Refusal(Status::kLengthRequired, "the request has no body");
  if (request.is_multipart_form_data()) {
    throw Refusal(Status::kUnsupportedMediaType, "the body must be JSON, not a form");
  }
  std::string body;
  bool fits = declared_bytes(request) <= max_bytes;
  bool is_whole = false;
  if (fits) {
    body.reserve(declared_bytes(request));
    // A chunked or compressed body shows its size only as it arrives.
    is_whole = reader([&](const char* bytes, size_t count) {
      fits = body.size() + count <= max_bytes;
      if (fits) body.append(bytes, count);
      return fits;
    });
  }
  if (!fits) {
    throw Refusal(Status::kTooLarge, "the body is larger than ", max_bytes,
                  " bytes (--max-body-bytes)");
  }
  require(is_whole, "the body is incomplete, or wrongly encoded");
  return body;
}

Reply error_reply(const std::string& message) {
  using nlohmann::json;
  return {json{{"error", message}}.dump(-1, ' ', false, json::error_handler_t::replace)};
}

void fill(httplib::Response& response, Reply reply, bool will_close) {
  if (will_close) response.set_header("Connection", "close");
  if (reply.json_length) response.set_header(kJsonLengthHeader, std::to_string(*reply.json_length));
  response.set_header("Content-Type",
                      reply.json_length ? "application/octet-stream" : "application/json");
  response.body = std::move(reply.body);
}

}  // namespace

bool answer_request(const httplib::Request& request, httplib::Response& response,
                    const httplib::ContentReader* reader, const Handler& handler,
                    uint64_t max_body_bytes) {
  const auto start = std::chrono::steady_clock::now();
  bool is_read = !has_body(request);
  const Call call{reader != nullptr, request.path, request.get_header_value(kJsonLengthHeader),
                  [&] {
                    std::string body = read_body(request, *reader, max_body_bytes);
                    is_read = true;
                    return body;
                  }};
  Status status = Status::kOk;
  std::string error;
  Reply reply;
  try {
    if (!call.is_post && request.method != "GET" && request.method != "HEAD") {
      throw Refusal(Status::kMethodNotAllowed, "the server takes only GET and POST");
    }
    reply = handler(call);
  } catch (const std::exception& failure) {
    const auto* const refusal = dynamic_cast<const Refusal*>(&failure);
    status = refusal == nullptr ? Status::kInternalError : refusal->status();
    error = std::string_view(failure.what()).substr(0, kLongestError);
    reply = error_reply(error);
  }
  response.status = static_cast<int>(status);
  fill(response, std::move(reply), /*will_close=*/!is_read);
  log_request(request, response.status, std::chrono::steady_clock::now() - start, error);
  return is_read;
}

void explain_bad_http(const httplib::Request& request, httplib::Response& response) {
  const std::string error = "the request's first line or headers are malformed or too long";
  fill(response, error_reply(error), /*will_close=*/true);
  log_request(request, response.status, {}, error);
}

}  // namespace encoding_server
