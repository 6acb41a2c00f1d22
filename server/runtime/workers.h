// The threads that run models: each in inference mode, and with a stream of its own.
#pragma once

#include <c10/core/Stream.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <queue>
#include <thread>
#include <vector>

namespace encoding_server {

class Workers {
 public:
  // Load the models first: the workers' streams start after what is queued on this thread's.
  Workers(int64_t count, c10::Device device);

  // Waits until a worker has done the job. What the job throws comes back as a Refusal.
  void run(const std::function<void()>& job);

  // An assertion in a GPU kernel makes all later work fail, until the process is restarted.
  [[nodiscard]] bool has_lost_device() const { return has_lost_device_; }

 private:
  using Task = std::packaged_task<void(c10::Stream)>;

  void work(const std::stop_token& stop, c10::Stream stream);

  std::mutex mutex_;
  std::vector<std::condition_variable_any*> idle_;  // the last has the warmest caches
  std::queue<Task> tasks_;
  std::atomic<bool> has_lost_device_ = false;
  std::vector<std::jthread> threads_;  // last, so that they end before the rest does
};

}  // namespace encoding_server
