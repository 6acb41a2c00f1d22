// HTTP, by cpp-httplib: connections, the limit on bodies, errors as JSON, and the log.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "http/message.h"
#include "options.h"
#include "stop_signals.h"

namespace httplib {
class Server;
}

namespace encoding_server {

class Listener {
 public:
  using Handler = std::function<Reply(const Call&)>;

  // Binds the port, or throws.
  Listener(const Options& options, const Handler& handler);
  ~Listener();

  [[nodiscard]] const std::string& url() const { return url_; }

  // On the signal it closes the port, and finishes the requests in flight.
  void serve_until(const StopSignals& stop);

 private:
  std::unique_ptr<httplib::Server> server_;
  std::string url_;
};

}  // namespace encoding_server
