#include "service.h"

#include <c10/util/ScopeExit.h>

#include <filesystem>
#include <string_view>

#include "protocol/request.h"
#include "protocol/response.h"

namespace encoding_server {
namespace {

constexpr std::string_view kModelsPath = "/v2/models/";

std::unique_ptr<Model> load(const std::string& path, c10::Device device, int64_t workers) {
  const auto failure = [&](const char* reason) {
    return std::runtime_error(concat("cannot load ", path, ": ", reason));
  };
  if (!std::filesystem::is_regular_file(path)) throw failure("there is no such file");
  try {
    return path.ends_with(".pt2") ? load_package(path, device, workers) : load_script(path, device);
  } catch (const c10::Error& error) {
    throw failure(error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw failure(error.what());
  }
}

auto load_all(const Options& options, c10::Device device) {
  std::map<std::string, std::unique_ptr<Model>> models;
  for (const auto& [name, path] : options.model_paths) {
    models[name] = load(path, device, options.workers);
  }
  return models;
}

void require_get(const Call& call) {
  if (call.is_post) throw Refusal(Status::kMethodNotAllowed, call.path, " takes GET");
}

[[noreturn]] void refuse_route(const Call& call) {
  throw Refusal(Status::kNotFound, "there is no route ", call.path);
}

}  // namespace

Service::Service(const Options& options) : Service(options, usable_device(options.device)) {}

Service::Service(const Options& options, c10::Device device)
    : limits_(options.limits),
      places_(options.workers + options.limits.queue),
      models_(load_all(options, device)),
      workers_(options.workers, device) {}

Reply Service::answer(const Call& call) {
  if (call.path.starts_with(kModelsPath)) {
    const std::string rest = call.path.substr(kModelsPath.size());
    const std::string name = rest.substr(0, rest.find('/'));
    return answer_for_model(call, name, rest.substr(name.size()));
  }
  const bool is_about_server = call.path == "/v2" || call.path == "/v2/";
  const bool is_live = call.path == "/v2/health/live";
  if (!is_about_server && !is_live && call.path != "/v2/health/ready") refuse_route(call);
  require_get(call);
  if (is_about_server) return server_metadata();
  return health(is_live ? R"({"live":true})" : R"({"ready":true})");
}

Reply Service::answer_for_model(const Call& call, const std::string& name,
                                const std::string& action) {
  const auto found = models_.find(name);
  if (found == models_.end()) throw Refusal(Status::kNotFound, "there is no model '", name, "'");
  Model& model = *found->second;

  if (action == "/infer") return infer(call, name, model);
  if (action.starts_with("/versions/")) {
    throw Refusal(Status::kNotFound, "models have no versions here; leave the version out");
  }
  if (!action.empty() && action != "/ready") refuse_route(call);
  require_get(call);
  if (action.empty()) return model_metadata(name, model.signature());
  return health(concat(R"({"name":")", name, R"(","ready":true})"));
}

Reply Service::infer(const Call& call, const std::string& name, Model& model) {
  if (!call.is_post) throw Refusal(Status::kMethodNotAllowed, call.path, " takes POST");

  // A request takes its place before its body is read, so the places bound the memory too.
  int64_t taken = places_taken_;
  do {
    if (taken == places_) {
      throw Refusal(Status::kUnavailable, "every worker is busy, and the queue of ", limits_.queue,
                    " is full (--max-queue)");
    }
  } while (!places_taken_.compare_exchange_weak(taken, taken + 1));
  const auto leave = c10::make_scope_exit([this] { --places_taken_; });

  const InferRequest request = decode_request(call.read_body(), call.json_length, limits_);
  const Arguments arguments = bind_inputs(model.signature(), request.inputs);
  std::vector<Tensor> outputs;
  workers_.run([&] { outputs = model.run(arguments); });
  return encode_response(name, request, outputs);
}

Reply Service::health(const std::string& body) const {
  if (workers_.has_lost_device()) {
    throw Refusal(Status::kUnavailable, "the GPU has failed, and the server must be restarted");
  }
  return {body};
}

}  // namespace encoding_server
