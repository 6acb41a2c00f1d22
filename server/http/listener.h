// Accepts connections, and has cpp-httplib parse their requests.
#pragma once

#include <csignal>

#include "http/message.h"
#include "options.h"

namespace encoding_server {

// Holds back SIGTERM and SIGINT, in this thread and in all that it starts from now on.
sigset_t hold_stop_signals();

// On the first signal it closes the port, and gives the requests in flight until the shutdown
// timeout. Throws if it cannot listen.
void serve_until(const sigset_t& signals, const Options& options, const Handler& handler);

}  // namespace encoding_server
