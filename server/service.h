// The protocol's routes, over the models of the command line.
#pragma once

#include "http/message.h"
#include "options.h"

namespace encoding_server {

// Loads the models and starts the workers, or throws. Threads may call the handler at once.
Handler start_service(const Options& options);

}  // namespace encoding_server
