#pragma once

#include <pthread.h>
#include <unistd.h>

#include <csignal>

namespace encoding_server {

// Holds back SIGTERM and SIGINT, in this thread and in all that it starts from now on.
class StopSignals {
 public:
  StopSignals() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGTERM);
    sigaddset(&signals_, SIGINT);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  }

  // Returns on the first signal. A second one ends the process at once.
  void wait() const {
    int received = 0;
    sigwait(&signals_, &received);
    pthread_sigmask(SIG_UNBLOCK, &signals_, nullptr);
  }

  static void send() { kill(getpid(), SIGTERM); }

 private:
  sigset_t signals_{};
};

}  // namespace encoding_server
