#pragma once

#include <httplib.h>

#include <condition_variable>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

namespace encoding_server {

// A thread for each connection. cpp-httplib gives a connection its thread until it closes, so in a
// small pool a few idle clients would keep out all others, health checks included.
class ConnectionThreads final : public httplib::TaskQueue {
  // void in old releases, and later whether the connection was taken
  using Taken = decltype(std::declval<httplib::TaskQueue&>().enqueue({}));

 public:
  Taken enqueue(std::function<void()> serve) override {
    std::unique_lock lock(mutex_);
    // Further clients wait in the kernel's backlog.
    one_closed_.wait(lock, [&] { return open_ < kMostConnections; });
    try {
      std::thread([this, serve] {
        serve();
        const std::scoped_lock closing(mutex_);
        --open_;
        one_closed_.notify_all();
      }).detach();
      ++open_;
    } catch (const std::system_error&) {  // the system has no thread to spare
      lock.unlock();
      serve();
    }
    return static_cast<Taken>(true);  // NOLINT(readability-avoid-return-with-void-value)
  }

  void shutdown() override {
    std::unique_lock lock(mutex_);
    one_closed_.wait(lock, [&] { return open_ == 0; });
  }

 private:
  static constexpr int kMostConnections = 768;  // within the usual limit of 1024 open files

  std::mutex mutex_;
  std::condition_variable one_closed_;
  int open_ = 0;
};

}  // namespace encoding_server
