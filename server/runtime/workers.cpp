#include "runtime/workers.h"

#include <ATen/Parallel.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

#include "refusal.h"

namespace encoding_server {
namespace {

void wait_for(c10::Stream stream) {
  if (!stream.device().is_cpu()) stream.synchronize();
}

}  // namespace

c10::Device usable_device(const std::string& name) {
  if (name == "cpu") return c10::kCPU;
  const int count = c10::impl::hasDeviceGuardImpl(c10::kCUDA)
                        ? c10::impl::VirtualGuardImpl(c10::kCUDA).deviceCount()
                        : 0;
  std::string present = "cpu";
  for (int index = 0; index < count; ++index) {
    const c10::Device gpu(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
    if (name == gpu.str() || name == "cuda") return gpu;
    present += concat(", ", gpu);
  }
  throw std::runtime_error(concat("--device is '", name, "', but torch finds only ", present));
}

Workers::Workers(int64_t count, c10::Device device) {
  // Each worker has a team of threads to itself, and together they should not exceed the cores.
  at::set_num_threads(std::max(1, at::get_num_threads() / static_cast<int>(count)));

  const c10::impl::VirtualGuardImpl backend(device.type());
  const c10::Stream loading = backend.getStream(device);
  wait_for(loading);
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
    } catch (const c10::Error& error) {
      refuse(stream, error.what_without_backtrace());
    } catch (const std::exception& error) {
      refuse(stream, error.what());
    }
  });
  std::future<void> done = task.get_future();
  {
    const std::scoped_lock lock(mutex_);
    tasks_.push(std::move(task));
  }
  has_task_.notify_one();
  done.get();
}

void Workers::work(const std::stop_token& stop, c10::Stream stream) {
  at::init_num_threads();
  const c10::InferenceMode inference;
  const c10::StreamGuard on_stream(stream);
  while (true) {
    std::unique_lock lock(mutex_);
    if (!has_task_.wait(lock, stop, [&] { return !tasks_.empty(); })) return;
    Task task = std::move(tasks_.front());
    tasks_.pop();
    lock.unlock();
    task(stream);
  }
}

void Workers::refuse(c10::Stream stream, const std::string& reason) {
  try {
    wait_for(stream);
  } catch (const std::exception&) {
    has_lost_device_ = true;
    throw Refusal(Status::kInternalError, "the GPU has failed: ", reason);
  }
  throw Refusal(Status::kBadRequest, "the model failed: ", reason);
}

}  // namespace encoding_server
