#include "http/listener.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>

#include <array>
#include <condition_variable>
#include <iostream>
#include <limits>
#include <mutex>
#include <set>
#include <thread>

#include "http/exchange.h"

namespace encoding_server {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kMostHeaderBytes = 65536;
constexpr size_t kLongestPath = 512;
constexpr size_t kMostConnections = 768;  // within the usual limit of 1024 open files

thread_local Exchange* exchange = nullptr;  // cpp-httplib passes its handlers no context

// Gives each connection a thread. In cpp-httplib's own pool, a few idle clients would keep out all
// others, health checks included.
class Listener final : httplib::Server {
  using Request = httplib::Request;
  using Response = httplib::Response;

 public:
  Listener(const Limits& limits, const encoding_server::Handler& handler) : limits_(limits) {
    set_tcp_nodelay(true);
    set_keep_alive_max_count(std::numeric_limits<int>::max());
    set_keep_alive_timeout(kPatience.count());
    Post(R"([\s\S]*)",
         [&](const Request& request, Response& response, const httplib::ContentReader& reader) {
           exchange->answer(request, response, &reader, handler);
         });
    // Routing would read the bodies of other methods into memory.
    set_pre_routing_handler([&](const Request& request, Response& response) {
      if (request.method == "POST") return HandlerResponse::Unhandled;
      exchange->answer(request, response, nullptr, handler);
      return HandlerResponse::Handled;
    });
    set_error_handler(HandlerWithResponse([](const Request& request, Response& response) {
      if (!response.body.empty()) return HandlerResponse::Unhandled;
      exchange->explain_bad_http(request, response);
      return HandlerResponse::Handled;
    }));
    // The default, SO_REUSEPORT, would let two servers share a port unawares.
    set_socket_options([](int socket) {
      const int yes = 1;
      setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
    });
  }

  // Returns the URL.
  std::string open_port(const std::string& host, int port) {
    const int bound = port == 0 ? bind_to_any_port(host) : port;
    if (bound < 0 || (port != 0 && !bind_to_port(host, port))) {
      throw std::runtime_error(concat("cannot listen on ", host, " port ", port,
                                      ": it is taken, forbidden or not this machine's"));
    }
    ::listen(svr_sock_, SOMAXCONN);  // with the default of 5, a burst of clients waits a second
    fcntl(svr_sock_, F_SETFL, O_NONBLOCK);  // a client may leave between poll and accept
    const bool is_ipv6 = host.find(':') != std::string::npos;
    return concat("http://", is_ipv6 ? concat('[', host, ']') : host, ':', bound);
  }

  void accept_until(int stop_event) {
    std::array<pollfd, 2> events{{{stop_event, POLLIN, 0}, {svr_sock_, POLLIN, 0}}};
    while (poll(events.data(), events.size(), -1) < 0 || events[0].revents == 0) {
      if (!accept_one()) std::this_thread::sleep_for(10ms);  // clients wait in the backlog
    }
    close(svr_sock_.exchange(INVALID_SOCKET));
  }

  void drain() {
    is_stopping_ = true;
    eventfd_write(stopping_event_, 1);
    std::unique_lock lock(mutex_);
    const auto is_idle = [&] { return sockets_.empty(); };
    if (one_closed_.wait_for(lock, std::chrono::seconds(limits_.shutdown_seconds), is_idle)) return;
    std::cerr << concat("cutting off ", sockets_.size(), " connections (--shutdown-timeout)\n");
    for (const int socket : sockets_) shutdown(socket, SHUT_RDWR);
    if (!one_closed_.wait_for(lock, 1s, is_idle)) std::_Exit(0);  // nothing interrupts a model
  }

 private:
  bool accept_one() {
    const std::scoped_lock lock(mutex_);
    if (sockets_.size() == kMostConnections) return false;
    const int socket = accept4(svr_sock_, nullptr, nullptr, SOCK_CLOEXEC);
    if (socket < 0) return false;
    try {
      std::thread([this, socket] {
        serve_connection(socket);
        const std::scoped_lock closing(mutex_);
        sockets_.erase(socket);
        close(socket);
        one_closed_.notify_all();
      }).detach();
    } catch (const std::system_error&) {  // the system has no thread to spare
      close(socket);
      return false;
    }
    sockets_.insert(socket);
    return true;
  }

  void serve_connection(int socket) {
    Connection connection(socket);
    bool is_last = false;
    while (!is_last && connection.wait_for_request(stopping_event_)) {
      is_last = is_stopping_;
      const bool can_go_on = serve_request(connection, is_last);
      // The place is free before the last byte leaves, so the client's next request finds it.
      if (!connection.flush()) return;
      if (!can_go_on) connection.linger();
      is_last |= !can_go_on;
    }
  }

  bool serve_request(Connection& connection, bool& is_last) {
    Exchange current(connection, limits_);
    exchange = &current;
    connection.set_deadline(std::chrono::seconds(limits_.transfer_seconds));
    connection.allow(kMostHeaderBytes);
    const bool was_answered = process_request(connection, is_last, is_last, [&](Request& request) {
      connection.allow(2 * limits_.body_bytes + kMostHeaderBytes);  // chunks have some overhead
      // No route is longer, and matching one takes stack for each character.
      request.path = request.path.substr(0, kLongestPath);
      // cpp-httplib would obey these, and its Brotli takes seconds for one tensor.
      request.ranges.clear();
      request.headers.erase("Accept-Encoding");
    });
    exchange = nullptr;
    return was_answered && current.is_read();
  }

  Limits limits_;
  std::atomic<bool> is_stopping_ = false;
  int stopping_event_ = eventfd(0, EFD_CLOEXEC);
  std::mutex mutex_;
  std::condition_variable one_closed_;
  std::set<int> sockets_;
};

}  // namespace

sigset_t hold_stop_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

void serve_until(const sigset_t& signals, const Options& options, const Handler& handler) {
  Listener listener(options.limits, handler);
  const std::string url = listener.open_port(options.host, static_cast<int>(options.port));
  std::cout << concat("listening on ", url, '\n');
  listener.accept_until(signalfd(-1, &signals, SFD_CLOEXEC));
  sigwaitinfo(&signals, nullptr);
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);  // a second one ends the process at once
  listener.drain();
}

}  // namespace encoding_server
