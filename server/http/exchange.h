#pragma once

#include "http/connection.h"
#include "http/message.h"
#include "options.h"
#include "refusal.h"

namespace encoding_server {

// One request and its response, which it logs. It holds the request's place in the queue.
class Exchange {
 public:
  Exchange(Connection& connection, const Limits& limits)
      : connection_(&connection), limits_(limits) {}

  // Only a POST has a `reader`.
  void answer(const httplib::Request& request, httplib::Response& response,
              const httplib::ContentReader* reader, const Handler& handler);

  // Completes the response to a request that cpp-httplib could not parse.
  void explain_bad_http(const httplib::Request& request, httplib::Response& response);

  // Whether the request was read to its end, so that the connection can take another.
  [[nodiscard]] bool is_read() const { return is_read_; }

 private:
  std::string read_body(const httplib::Request& request, const httplib::ContentReader& reader);
  // Unless the status is kOk, the reply's body is the error's message.
  void respond(const httplib::Request& request, httplib::Response& response, Status status,
               Reply reply);

  Connection* connection_;
  Limits limits_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  bool is_read_ = false;
  std::shared_ptr<void> place_;
};

}  // namespace encoding_server
