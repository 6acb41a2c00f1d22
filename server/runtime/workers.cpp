#include "runtime/workers.h"

#include <ATen/Parallel.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

#include "runtime/model.h"

namespace encoding_server {
namespace {

// False if the device has failed.
bool synchronize(c10::Stream stream) try {
  if (!stream.device().is_cpu()) stream.synchronize();
  return true;
} catch (const std::exception&) {
  return false;
}

}  // namespace

Workers::Workers(int64_t count, c10::Device device) {
  // Each worker has a team of threads to itself, and together they should not exceed the cores.
  at::set_num_threads(std::max(1, at::get_num_threads() / static_cast<int>(count)));

  const c10::impl::VirtualGuardImpl backend(device.type());
  const c10::Stream loading = backend.getStream(device);
  if (!synchronize(loading)) throw std::runtime_error("the GPU failed during loading");
  for (int64_t i = 0; i < count; ++i) {
    const c10::Stream stream = device.is_cpu() ? loading : backend.getStreamFromGlobalPool(device);
    threads_.emplace_back([this, stream](const std::stop_token& stop) { work(stop, stream); });
  }
}

void Workers::run(const std::function<void()>& job) {
  Task task([&](c10::Stream stream) {
    try {
      job();
    } catch (const Refusal&) {
      throw;
    } catch (const std::exception& error) {
      if (!synchronize(stream)) has_lost_device_ = true;
      require(!has_lost_device_, Status::kInternalError, "the GPU has failed: ", message_of(error));
      throw Refusal(Status::kBadRequest, "the model failed: ", message_of(error));
    }
  });
  std::future<void> done = task.get_future();
  {
    const std::scoped_lock lock(mutex_);
    tasks_.push(std::move(task));
    if (!idle_.empty()) {
      idle_.back()->notify_one();
      idle_.pop_back();
    }
  }
  done.get();
}

void Workers::work(const std::stop_token& stop, c10::Stream stream) {
  at::init_num_threads();
  const c10::InferenceMode inference;
  const c10::StreamGuard on_stream(stream);
  std::condition_variable_any wake;
  const auto is_wanted = [&] { return std::ranges::find(idle_, &wake) == idle_.end(); };
  while (true) {
    std::unique_lock lock(mutex_);
    while (tasks_.empty()) {
      idle_.push_back(&wake);
      if (!wake.wait(lock, stop, is_wanted)) return;
    }
    Task task = std::move(tasks_.front());
    tasks_.pop();
    lock.unlock();
    task(stream);
  }
}

}  // namespace encoding_server
