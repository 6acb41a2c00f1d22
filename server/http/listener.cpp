#include "http/listener.h"

#include <httplib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <future>
#include <limits>

#include "http/connection.h"
#include "http/connection_threads.h"
#include "http/exchange.h"
#include "refusal.h"

namespace encoding_server {
namespace {

constexpr uint64_t kMostHeaderBytes = 65536;
constexpr size_t kLongestPath = 512;

// How a handler tells its connection that the next bytes will be a new request.
thread_local bool was_read_to_its_end = false;

}  // namespace

class Listener::Server final : public httplib::Server {
  using Request = httplib::Request;
  using Response = httplib::Response;

 public:
  Server(const encoding_server::Handler& handler, uint64_t max_body_bytes)
      : max_body_bytes_(max_body_bytes) {
    new_task_queue = [] { return new ConnectionThreads; };
    set_tcp_nodelay(true);
    set_keep_alive_max_count(std::numeric_limits<int>::max());
    set_keep_alive_timeout(kPatience.count());
    set_payload_max_length(std::numeric_limits<size_t>::max());  // ours has the better message

    const auto answer = [handler, max_body_bytes](const Request& request, Response& response,
                                                  const httplib::ContentReader* reader) {
      was_read_to_its_end = answer_request(request, response, reader, handler, max_body_bytes);
    };
    Post(R"([\s\S]*)",
         [answer](const Request& request, Response& response,
                  const httplib::ContentReader& reader) { answer(request, response, &reader); });
    // Routing would read the bodies of other methods into memory.
    set_pre_routing_handler([answer](const Request& request, Response& response) {
      if (request.method == "POST") return HandlerResponse::Unhandled;
      answer(request, response, nullptr);
      return HandlerResponse::Handled;
    });
    set_error_handler(HandlerWithResponse([](const Request& request, Response& response) {
      if (!response.body.empty()) return HandlerResponse::Unhandled;
      explain_bad_http(request, response);
      return HandlerResponse::Handled;
    }));
    // The default, SO_REUSEPORT, would let two servers share a port unawares.
    set_socket_options([](int socket) {
      const int yes = 1;
      setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
    });
  }

  ~Server() override { close(stop_event_); }

  // Returns the port.
  int open_port(const std::string& host, int port) {
    const int bound = port == 0 ? bind_to_any_port(host) : port;
    if (bound < 0 || (port != 0 && !bind_to_port(host, port))) {
      throw std::runtime_error(concat("cannot listen on ", host, " port ", port,
                                      ": it is taken, forbidden or not this machine's"));
    }
    ::listen(svr_sock_, SOMAXCONN);  // with the default of 5, a burst of clients waits a second
    return bound;
  }

  void begin_stopping() {
    is_stopping_ = true;
    eventfd_write(stop_event_, 1);
    stop();
  }

 private:
  bool process_and_close_socket(int socket) override {
    Connection connection(socket);
    bool is_last = false;
    while (!is_last && connection.wait_for_request(stop_event_)) {
      is_last = is_stopping_;
      was_read_to_its_end = false;
      connection.allow(kMostHeaderBytes);
      const bool was_answered = serve_request(connection, is_last);
      if (!connection.flush() || !was_answered) return false;
      if (!was_read_to_its_end) {
        connection.linger();
        break;
      }
    }
    return true;
  }

  // A template, so that the call which this release of cpp-httplib lacks is not compiled.
  template <typename Self = Server>
  bool serve_request(Connection& connection, bool& is_last) {
    const auto after_headers = [&](Request& request) {
      connection.allow(2 * max_body_bytes_ + kMostHeaderBytes);  // chunks have some overhead
      // No route is longer, and matching one takes stack for each character.
      request.path = request.path.substr(0, kLongestPath);
      // cpp-httplib would obey these, and its Brotli takes seconds for one tensor.
      request.ranges.clear();
      request.headers.erase("Accept-Encoding");
    };
    Self& self = *this;
    if constexpr (requires { self.process_request(connection, is_last, is_last, after_headers); }) {
      return self.process_request(connection, is_last, is_last, after_headers);
    } else {
      std::string ip;
      int port = 0;
      connection.get_remote_ip_and_port(ip, port);
      return self.process_request(connection, ip, port, "", 0, is_last, is_last, after_headers);
    }
  }

  uint64_t max_body_bytes_;
  std::atomic<bool> is_stopping_ = false;
  int stop_event_ = eventfd(0, EFD_CLOEXEC);
};

Listener::Listener(const Options& options, const Handler& handler)
    : server_(std::make_unique<Server>(handler, options.limits.body_bytes)) {
  const int port = server_->open_port(options.host, static_cast<int>(options.port));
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
  // Until it runs, stopping it has no effect.
  while (!server_->is_running() &&
         serving.wait_for(std::chrono::milliseconds(1)) == std::future_status::timeout) {
  }
  stop.wait();
  server_->begin_stopping();
  if (!serving.get()) throw std::runtime_error("cannot accept connections any more");
}

}  // namespace encoding_server
