#include "service.h"

#include "protocol/response.h"
#include "runtime/hardware.h"
#include "runtime/transfer.h"
#include "runtime/workers.h"

namespace encoding_server {
namespace {

constexpr std::string_view kModelsPath = "/v2/models/";

auto load_models(const Options& options, c10::Device device) {
  std::map<std::string, std::unique_ptr<Model>> models;
  for (const auto& [name, path] : options.model_paths) {
    try {
      const auto metadata = inspect_archive(path);
      models[name] = metadata ? load_package(path, *metadata, device, options.workers)
                              : load_script(path, device);
    } catch (const std::exception& error) {
      throw std::runtime_error(concat("cannot load ", path, ": ", message_of(error)));
    }
  }
  return models;
}

void require_get(const Call& call, bool is_route) {
  require(is_route, Status::kNotFound, "there is no route ", call.path);
  require(!call.is_post, Status::kMethodNotAllowed, call.path, " takes GET");
}

class Service {
 public:
  Service(const Options& options, c10::Device device)
      : limits_(options.limits),
        free_places_(options.workers + options.limits.queue),
        models_(load_models(options, device)),
        workers_(options.workers, device) {}

  Reply answer(const Call& call) {
    if (call.path.starts_with(kModelsPath)) return answer_for_model(call);
    const bool is_about_server = call.path == "/v2" || call.path == "/v2/";
    const bool is_live = call.path == "/v2/health/live";
    require_get(call, is_about_server || is_live || call.path == "/v2/health/ready");
    if (is_about_server) return server_metadata();
    return health(is_live ? R"({"live":true})" : R"({"ready":true})");
  }

 private:
  Reply answer_for_model(const Call& call) {
    const std::string rest = call.path.substr(kModelsPath.size());
    const std::string name = rest.substr(0, rest.find('/'));
    const std::string action = rest.substr(name.size());
    require(models_.contains(name), Status::kNotFound, "there is no model '", name, "'");
    Model& model = *models_.at(name);

    if (action == "/infer") return infer(call, name, model);
    require(!action.starts_with("/versions/"), Status::kNotFound,
            "models have no versions here; leave the version out");
    require_get(call, action.empty() || action == "/ready");
    if (action.empty()) return model_metadata(name, model.signature());
    return health(concat(R"({"name":")", name, R"(","ready":true})"));
  }

  Reply infer(const Call& call, const std::string& name, Model& model) {
    require(call.is_post, Status::kMethodNotAllowed, call.path, " takes POST");
    std::shared_ptr<void> place = take_place();
    const std::string body = call.read_body();
    const InferRequest request = decode_request(body, call.json_length, model.signature(), limits_);
    const Arguments arguments = bind_inputs(model.signature(), request.inputs);

    std::vector<ChosenOutput> chosen;
    workers_.run([&] {
      require(!call.has_client_left(), Status::kClientLeft, "the client has left");
      const std::vector<Output> outputs = model.run(arguments);
      chosen = choose_outputs(request, describe(outputs), limits_);
      for (ChosenOutput& each : chosen) each.tensor.data = to_host(outputs[each.position].value);
    });
    Reply reply = encode_response(name, request, chosen);
    reply.place = std::move(place);
    return reply;
  }

  // A request has one from before its body is read until its reply is sent, which bounds memory.
  std::shared_ptr<void> take_place() {
    int64_t free = free_places_;
    do {
      require(free > 0, Status::kUnavailable, "every worker is busy, and the queue of ",
              limits_.queue, " is full (--max-queue)");
    } while (!free_places_.compare_exchange_weak(free, free - 1));
    return {&free_places_, [](std::atomic<int64_t>* count) { ++*count; }};
  }

  [[nodiscard]] Reply health(const std::string& body) const {
    require(!workers_.has_lost_device(), Status::kUnavailable,
            "the GPU has failed, and the server must be restarted");
    return {body};
  }

  Limits limits_;
  std::atomic<int64_t> free_places_;
  std::map<std::string, std::unique_ptr<Model>> models_;
  Workers workers_;
};

}  // namespace

Handler start_service(const Options& options) {
  const auto service = std::make_shared<Service>(options, usable_device(options.device));
  return [service](const Call& call) { return service->answer(call); };
}

}  // namespace encoding_server
