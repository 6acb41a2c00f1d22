#pragma once

#include <ATen/core/Tensor.h>

#include "protocol/signature.h"
#include "runtime/archive.h"

namespace encoding_server {

struct Output {
  std::string name;
  at::Tensor value;  // still on the device
};

class Model {
 public:
  virtual ~Model() = default;

  [[nodiscard]] const Signature& signature() const { return signature_; }

  // Runs on the calling thread's stream. Threads may call it at once, and no call affects another.
  virtual std::vector<Output> run(const Arguments& arguments) = 0;

 protected:
  Signature signature_;
};

std::unique_ptr<Model> load_script(const std::string& path, c10::Device device);

std::unique_ptr<Model> load_package(const std::string& path, const Metadata& metadata,
                                    c10::Device device, int64_t workers);

inline const char* message_of(const std::exception& error) {
  const auto* const torchs = dynamic_cast<const c10::Error*>(&error);
  return torchs == nullptr ? error.what() : torchs->what_without_backtrace();
}

}  // namespace encoding_server
