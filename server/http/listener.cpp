#include "http/listener.h"

#include <httplib.h>
#include <sys/socket.h>

#include <chrono>
#include <cstdlib>
#include <future>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>
#include <utility>

#include "http/connection_threads.h"
#include "http/request_log.h"
#include "refusal.h"

namespace encoding_server {
namespace {

using Clock = std::chrono::steady_clock;
using Outcome = httplib::Server::HandlerResponse;

constexpr auto kJson = "application/json";
constexpr size_t kLongestError = 1000;  // it may quote the request
constexpr std::chrono::seconds kPatience{5};

std::string error_body(const std::string& message) {
  using nlohmann::json;
  return json{{"error", message}}.dump(-1, ' ', false, json::error_handler_t::replace);
}

// One request and its response.
class Exchange {
 public:
  // Only a POST has a `reader`.
  Exchange(const httplib::Request& request, httplib::Response& response,
           const httplib::ContentReader* reader, int64_t max_body_bytes)
      : request_(request), response_(response), reader_(reader), max_body_bytes_(max_body_bytes) {}

  void answer(const Listener::Handler& handler) {
    const Clock::time_point start = Clock::now();
    Status status = Status::kOk;
    std::string error;
    Reply reply;
    try {
      reply = handler(call());
    } catch (const std::exception& failure) {
      const auto* const refusal = dynamic_cast<const Refusal*>(&failure);
      status = refusal == nullptr ? Status::kInternalError : refusal->status();
      error = std::string_view(failure.what()).substr(0, kLongestError);
      reply = {error_body(error)};
    }
    response_.status = static_cast<int>(status);
    send(std::move(reply));
    log_request(request_, response_.status, Clock::now() - start, error);
  }

 private:
  enum class Body : uint8_t { kUnread, kPartlyRead, kRead };

  [[nodiscard]] uint64_t declared_bytes() const {
    return std::strtoull(request_.get_header_value("Content-Length").c_str(), nullptr, 10);
  }

  [[nodiscard]] bool has_body() const {
    return declared_bytes() > 0 || request_.has_header("Transfer-Encoding");
  }

  Call call() {
    if (reader_ == nullptr && request_.method != "GET" && request_.method != "HEAD") {
      throw Refusal(Status::kMethodNotAllowed, "the server takes only GET and POST");
    }
    return {reader_ != nullptr, request_.path, request_.get_header_value(kJsonLengthHeader),
            [this] { return read_body(); }};
  }

  std::string read_body() {
    if (!has_body()) throw Refusal(Status::kLengthRequired, "the request has no body");
    if (request_.is_multipart_form_data()) {
      throw Refusal(Status::kUnsupportedMediaType, "the body must be JSON, not a form");
    }
    std::string body;
    bool fits = declared_bytes() <= max_body_bytes_;
    if (fits) {
      body.reserve(declared_bytes());
      // A chunked or compressed body shows its size only as it arrives.
      const bool is_whole = (*reader_)([&](const char* bytes, size_t count) {
        fits = body.size() + count <= max_body_bytes_;
        if (fits) body.append(bytes, count);
        return fits;
      });
      body_ = is_whole ? Body::kRead : Body::kPartlyRead;
    }
    if (!fits) {
      throw Refusal(Status::kTooLarge, "the body is larger than ", max_body_bytes_,
                    " bytes (--max-body-bytes)");
    }
    require(body_ == Body::kRead, "the body is incomplete, or wrongly encoded");
    return body;
  }

  void send(Reply reply) {
    if (reply.json_length) {
      response_.set_header(kJsonLengthHeader, std::to_string(*reply.json_length));
    }
    if (has_body() && body_ != Body::kRead) {
      send_and_close(std::move(reply.body));
    } else {
      response_.set_header("Content-Type", reply.json_length ? "application/octet-stream" : kJson);
      response_.body = std::move(reply.body);
    }
  }

  // What is left of the body must not be taken for the next request. A content provider that fails
  // is the only way to make cpp-httplib close a connection.
  void send_and_close(std::string body) {
    std::optional<httplib::ContentReader> rest;
    if (reader_ != nullptr && body_ == Body::kUnread && !request_.is_multipart_form_data()) {
      rest = *reader_;
    }
    response_.set_header("Connection", "close");
    const size_t length = body.size();
    response_.set_content_provider(
        length, kJson, [body = std::move(body), rest](size_t, size_t, httplib::DataSink& sink) {
          sink.write(body.data(), body.size());
          // Most clients read only once they have sent everything, and would miss the answer.
          const Clock::time_point deadline = Clock::now() + kPatience;
          if (rest) (*rest)([&](const char*, size_t) { return Clock::now() < deadline; });
          return false;
        });
  }

  const httplib::Request& request_;
  httplib::Response& response_;
  const httplib::ContentReader* reader_;
  uint64_t max_body_bytes_;
  Body body_ = Body::kUnread;
};

// cpp-httplib would obey these, and its Brotli takes seconds for one tensor.
void ignore_ranges_and_compression(const httplib::Request& request) {
  auto& own = const_cast<httplib::Request&>(request);  // the object itself is not const
  own.ranges.clear();
  own.headers.erase("Accept-Encoding");
}

Outcome explain_bad_http(const httplib::Request& request, httplib::Response& response) {
  if (response.has_header("Content-Type")) return Outcome::Unhandled;  // one of our own
  const std::string error = "the request's first line or headers are malformed or too long";
  ignore_ranges_and_compression(request);
  response.set_content(error_body(error), kJson);
  log_request(request, response.status, {}, error);
  return Outcome::Handled;
}

void route(httplib::Server& server, const Listener::Handler& handler, int64_t max_body_bytes) {
  // Left to itself, cpp-httplib would read the bodies of other methods into memory.
  server.set_pre_routing_handler([=](const httplib::Request& request, httplib::Response& response) {
    ignore_ranges_and_compression(request);
    if (request.method == "POST") return Outcome::Unhandled;
    Exchange(request, response, nullptr, max_body_bytes).answer(handler);
    return Outcome::Handled;
  });
  server.Post(R"([\s\S]*)", [=](const httplib::Request& request, httplib::Response& response,
                                const httplib::ContentReader& reader) {
    Exchange(request, response, &reader, max_body_bytes).answer(handler);
  });
  server.set_error_handler(httplib::Server::HandlerWithResponse(explain_bad_http));
}

// Returns the port.
int bind_port(httplib::Server& server, const std::string& host, int port) {
  int listening = -1;
  // The default, SO_REUSEPORT, would let two servers share a port unawares.
  server.set_socket_options([&listening](int socket) {
    const int yes = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
    listening = socket;
  });
  const int bound = port == 0 ? server.bind_to_any_port(host) : port;
  if (bound < 0 || (port != 0 && !server.bind_to_port(host, port))) {
    throw std::runtime_error(concat("cannot listen on ", host, " port ", port,
                                    ": it is taken, forbidden or not this machine's"));
  }
  server.set_socket_options(nullptr);
  listen(listening, SOMAXCONN);  // with the default of 5, a burst of clients waits for a second
  return bound;
}

}  // namespace

Listener::Listener(const Options& options, const Handler& handler)
    : server_(std::make_unique<httplib::Server>()) {
  server_->new_task_queue = [] { return new ConnectionThreads; };
  server_->set_tcp_nodelay(true);
  server_->set_keep_alive_max_count(std::numeric_limits<int>::max());
  server_->set_keep_alive_timeout(kPatience.count());
  server_->set_read_timeout(kPatience);
  server_->set_write_timeout(kPatience);
  route(*server_, handler, options.limits.body_bytes);

  const int port = bind_port(*server_, options.host, static_cast<int>(options.port));
  const bool is_ipv6 = options.host.find(':') != std::string::npos;
  url_ = concat("http://", is_ipv6 ? concat('[', options.host, ']') : options.host, ':', port);
}

Listener::~Listener() = default;

void Listener::serve_until(const StopSignals& stop) {
  std::future<bool> serving = std::async(std::launch::async, [this] {
    const bool was_stopped = server_->listen_after_bind();
    if (!was_stopped) StopSignals::send();
    return was_stopped;
  });
  // Until it runs, stop() has no effect.
  while (!server_->is_running() &&
         serving.wait_for(std::chrono::milliseconds(1)) == std::future_status::timeout) {
  }
  stop.wait();
  server_->stop();
  if (!serving.get()) throw std::runtime_error("cannot accept connections any more");
}

}  // namespace encoding_server
