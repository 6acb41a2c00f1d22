// encoding-server: serves TorchScript files and AOTInductor packages, with no Python in the
// process. Linking encoding-ops is all that registers its operators.
#include <csignal>
#include <iostream>

#include "http/listener.h"
#include "log.h"
#include "refusal.h"
#include "service.h"

int main(int argc, char** argv) {
  using namespace encoding_server;
  try {
    std::signal(SIGPIPE, SIG_IGN);  // a client or the log's reader may go away
    never_block_on_output();
    if (const auto options = parse_options(argc, argv)) {
      const sigset_t stop_signals = hold_stop_signals();
      serve_until(stop_signals, *options, start_service(*options));
    }
    return 0;
  } catch (const Refusal& error) {  // of the command line
    std::cerr << "encoding-server: " << error.what() << "; see --help\n";
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "encoding-server: " << error.what() << '\n';
    return 1;
  }
}
