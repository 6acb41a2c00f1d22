// Accepts connections, and has cpp-httplib parse their requests.
#pragma once

#include <memory>
#include <string>

#include "http/message.h"
#include "options.h"
#include "stop_signals.h"

namespace encoding_server {

class Listener {
 public:
  // Binds the port, or throws.
  Listener(const Options& options, const Handler& handler);
  ~Listener();

  [[nodiscard]] const std::string& url() const { return url_; }

  // On the signal it closes the port, and finishes the requests in flight.
  void serve_until(const StopSignals& stop);

 private:
  class Server;

  std::unique_ptr<Server> server_;
  std::string url_;
};

}  // namespace encoding_server
