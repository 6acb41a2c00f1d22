// encoding-server: serves TorchScript files and AOTInductor packages, with no Python in the
// process. It names nothing of encoding-ops: linking the library is what registers the operators.
#include <csignal>
#include <exception>
#include <iostream>
#include <stdexcept>

#include "http/listener.h"
#include "options.h"
#include "service.h"
#include "stop_signals.h"

namespace encoding_server {
namespace {

void serve(const Options& options) {
  std::signal(SIGPIPE, SIG_IGN);  // a client or the log's reader may go away
  const StopSignals stop;
  Service service(options);
  Listener listener(options, [&](const Call& call) { return service.answer(call); });
  std::cout << "listening on " << listener.url() << '\n' << std::flush;
  listener.serve_until(stop);
}

}  // namespace
}  // namespace encoding_server

int main(int argc, char** argv) {
  try {
    const auto options = encoding_server::parse_options({argv + 1, argv + argc});
    if (options.help) {
      std::cout << encoding_server::usage();
    } else {
      encoding_server::serve(options);
    }
    return 0;
  } catch (const std::invalid_argument& error) {
    std::cerr << "encoding-server: " << error.what() << "; see --help\n";
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "encoding-server: " << error.what() << '\n';
    return 1;
  }
}
