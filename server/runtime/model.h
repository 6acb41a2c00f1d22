#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <string>
#include <vector>

#include "protocol/signature.h"

namespace encoding_server {

class Model {
 public:
  virtual ~Model() = default;

  [[nodiscard]] virtual const Signature& signature() const = 0;

  // Runs on the calling thread's stream, and waits for the results. Threads may call it at once.
  virtual std::vector<Tensor> run(const Arguments& arguments) = 0;
};

std::unique_ptr<Model> load_script(const std::string& path, c10::Device device);

std::unique_ptr<Model> load_package(const std::string& path, c10::Device device, int64_t workers);

}  // namespace encoding_server
