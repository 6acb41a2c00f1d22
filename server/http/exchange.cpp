#include "http/exchange.h"

#include <algorithm>
#include <ctime>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>
#include <utility>

namespace encoding_server {
namespace {

constexpr size_t kLongestText = 1000;  // of an error or in the log, which quote the request
constexpr auto kLate = "the request paused for 5 s, or took too long (--transfer-timeout)";
constexpr auto kBadHttp =
    "the first line or headers are malformed, or too long: over 8 KiB a line or 64 KiB in all";

uint64_t declared_bytes(const httplib::Request& request) {
  return std::strtoull(request.get_header_value("Content-Length").c_str(), nullptr, 10);
}

bool has_body(const httplib::Request& request) {
  return declared_bytes(request) > 0 || request.has_header("Transfer-Encoding");
}

// A client must not be able to start a line of the log, or to steer a terminal.
std::string printable(std::string_view text) {
  std::string line(text.empty() ? "-" : text.substr(0, kLongestText));
  std::ranges::replace_if(line, [](unsigned char c) { return c < ' ' || c > '~'; }, ' ');
  return line;
}

// In one piece, so that threads do not mix their lines.
void log(const httplib::Request& request, int status,
         std::chrono::duration<double, std::milli> duration, const std::string& error) {
  const std::time_t now = std::time(nullptr);
  std::tm utc{};
  std::cerr << concat(std::put_time(gmtime_r(&now, &utc), "%FT%TZ "),
                      printable(request.remote_addr), ' ', printable(request.method), ' ',
                      printable(request.target), ' ', status, ' ', std::fixed, std::setprecision(3),
                      duration.count(), "ms ", printable(error), '\n');
}

}  // namespace

void Exchange::answer(const httplib::Request& request, httplib::Response& response,
                      const httplib::ContentReader* reader, const Handler& handler) try {
  is_read_ = !has_body(request);
  const Call call{reader != nullptr, request.path, request.get_header_value(kJsonLengthHeader),
                  [&] { return read_body(request, *reader); },
                  [&] { return connection_->has_client_left(); }};
  require(call.is_post || request.method == "GET" || request.method == "HEAD",
          Status::kMethodNotAllowed, "the server takes only GET and POST");
  respond(request, response, Status::kOk, handler(call));
} catch (const Refusal& refusal) {
  respond(request, response, refusal.status(), {refusal.what()});
} catch (const std::exception& failure) {
  respond(request, response, Status::kInternalError, {failure.what()});
}

void Exchange::explain_bad_http(const httplib::Request& request, httplib::Response& response) {
  const bool is_late = connection_->is_late();
  respond(request, response, is_late ? Status::kTimeout : static_cast<Status>(response.status),
          {is_late ? kLate : kBadHttp});
}

std::string Exchange::read_body(const httplib::Request& request,
                                const httplib::ContentReader& reader) {
  require(has_body(request), Status::kLengthRequired, "the request has no body");
  require(!request.is_multipart_form_data(), Status::kUnsupportedMediaType,
          "the body must be JSON, not a form");
  std::string body;
  bool fits = std::cmp_less_equal(declared_bytes(request), limits_.body_bytes);
  if (fits) {
    body.reserve(declared_bytes(request));
    // A chunked or compressed body shows its size only as it arrives.
    is_read_ = reader([&](const char* bytes, size_t count) {
      fits = std::cmp_less_equal(body.size() + count, limits_.body_bytes);
      if (fits) body.append(bytes, count);
      return fits;
    });
  }
  require(fits, Status::kTooLarge, "the body is larger than ", limits_.body_bytes,
          " bytes (--max-body-bytes)");
  require(is_read_ || !connection_->is_late(), Status::kTimeout, kLate);
  require(is_read_, "the body is incomplete, or wrongly encoded");
  return body;
}

void Exchange::respond(const httplib::Request& request, httplib::Response& response, Status status,
                       Reply reply) {
  using nlohmann::json;
  const std::string error = status == Status::kOk ? "" : reply.body.substr(0, kLongestText);
  if (status != Status::kOk) {
    reply.body = json{{"error", error}}.dump(-1, ' ', false, json::error_handler_t::replace);
  }
  response.status = static_cast<int>(status);
  if (!is_read_) response.set_header("Connection", "close");
  if (reply.json_length) response.set_header(kJsonLengthHeader, std::to_string(*reply.json_length));
  response.set_header("Content-Type",
                      reply.json_length ? "application/octet-stream" : "application/json");
  response.body = std::move(reply.body);
  place_ = std::move(reply.place);
  connection_->set_deadline(std::chrono::seconds(limits_.transfer_seconds));
  log(request, response.status, std::chrono::steady_clock::now() - start_, error);
}

}  // namespace encoding_server
