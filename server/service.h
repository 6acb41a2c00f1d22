// The protocol's routes, over the models of the command line.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>

#include "http/message.h"
#include "options.h"
#include "runtime/model.h"
#include "runtime/workers.h"

namespace encoding_server {

class Service {
 public:
  explicit Service(const Options& options);

  // Threads may call it at once. Throws a Refusal.
  Reply answer(const Call& call);

 private:
  Service(const Options& options, c10::Device device);

  Reply answer_for_model(const Call& call, const std::string& name, const std::string& action);
  Reply infer(const Call& call, const std::string& name, Model& model);
  [[nodiscard]] Reply health(const std::string& body) const;

  Limits limits_;
  int64_t places_;  // for the requests that run or wait
  std::atomic<int64_t> places_taken_ = 0;
  std::map<std::string, std::unique_ptr<Model>> models_;
  Workers workers_;
};

}  // namespace encoding_server
