// AOTInductor packages.
#include <ATen/ops/rand.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

#include "log.h"
#include "runtime/hardware.h"
#include "runtime/transfer.h"

namespace encoding_server {
namespace {

using nlohmann::json;
using Package = torch::inductor::AOTIModelPackageLoader;

constexpr auto kSignatureKey = "encoding_ops.signature";  // see encoding_ops/serving.py

// A template, so that the constructor which this torch lacks is not compiled.
template <typename Loader>
std::unique_ptr<Loader> open_package(const std::string& path, c10::Device device, size_t runners) {
  if constexpr (std::is_constructible_v<Loader, std::string, std::string, bool, size_t,
                                        c10::DeviceIndex>) {
    return std::make_unique<Loader>(path, "model", false, runners, device.index());
  } else {
    if (device.index() > 0) throw std::runtime_error("this torch runs packages only on cuda:0");
    std::cerr << "warning: with this torch, the requests for " << path << " take turns\n";
    return std::make_unique<Loader>(path);
  }
}

std::vector<TensorSpec> recorded_specs(const json& entries) {
  std::vector<TensorSpec> specs;
  for (const json& entry : entries) {
    std::vector<Dimension> dimensions;
    for (const json& size : entry.at("shape")) {
      dimensions.push_back({size.at("symbol"), size.at("scale"), size.at("offset"),
                            size.at("least"), size.at("most")});
    }
    specs.push_back({entry.at("name"), false, false, entry.at("datatype"), std::move(dimensions)});
  }
  return specs;
}

// The smallest sizes that the signature allows, though none under 2. Indices are all 0.
std::vector<at::Tensor> trial_inputs(const std::vector<TensorSpec>& specs, c10::Device device) {
  std::map<std::string, int64_t> symbols;
  const auto raise_to_fit = [&](const Dimension& size) {
    int64_t& value = symbols[size.symbol];
    while (size.scale > 0 && size.scale * value + size.offset < std::max(size.least, 2L)) ++value;
    return size.scale * value + size.offset;
  };
  for (const TensorSpec& spec : specs) std::ranges::for_each(spec.dimensions, raise_to_fit);
  std::vector<at::Tensor> inputs;
  for (const TensorSpec& spec : specs) {
    Shape shape(spec.dimensions.size());
    std::ranges::transform(spec.dimensions, shape.begin(), raise_to_fit);
    inputs.push_back(at::rand(shape).to(device, datatype_named(spec.datatype, "").scalar_type));
  }
  return inputs;
}

// A hash of each weight and buffer. torch 2.6 does not show them.
std::map<std::string, size_t> hash_constants(auto& runner) {
  std::map<std::string, size_t> hashes;
  if constexpr (requires { runner.extract_constants_map(false); }) {
    for (const auto& [name, tensor] : runner.extract_constants_map(/*use_inactive=*/false)) {
      if (tensor.layout() != c10::kStrided) continue;  // packed weights, which nothing writes
      const auto data = to_host(tensor);
      hashes[name] =
          std::hash<std::string_view>()({static_cast<const char*>(data.get()), tensor.nbytes()});
    }
  }
  return hashes;
}

// The first error is the cause, and those after it only pass it on.
std::string_view first_error(std::string_view printed) {
  for (const std::string_view prefix : {"Exception in aoti_torch: ", "Error: "}) {
    if (const size_t start = printed.find(prefix); start != std::string_view::npos) {
      printed.remove_prefix(start + prefix.size());
      break;
    }
  }
  return printed.substr(0, printed.find('\n'));
}

class PackageModel final : public Model {
 public:
  PackageModel(const std::string& path, const json& record, c10::Device device, size_t runners)
      : package_(open_package<Package>(path, device, runners)), device_(device) {
    signature_ = {"pytorch_aotinductor", recorded_specs(record.at("inputs")),
                  recorded_specs(record.at("outputs")), record.value("guards", Guards())};
    if (!record.value("is_stateless", false)) require_stateless();
  }

  std::vector<Output> run(const Arguments& arguments) override {
    std::vector<at::Tensor> inputs;
    for (const auto& argument : arguments) inputs.push_back(to_device(*argument[0], device_));
    const std::vector<at::Tensor> results = forward(inputs);
    const std::vector<TensorSpec>& specs = signature_.outputs;
    require(results.size() == specs.size(), Status::kInternalError, "the package returned ",
            results.size(), " tensors, but declares ", specs.size());
    std::vector<Output> outputs(results.size());
    for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = {specs[i].name, results[i]};
    return outputs;
  }

 private:
  std::vector<at::Tensor> forward(const std::vector<at::Tensor>& inputs) {
    // AOTInductor prints an error, and throws only "API call failed".
    std::string printed;
    captured_output = &printed;
    const auto release = c10::make_scope_exit([] { captured_output = nullptr; });
    try {
      return package_->run(inputs);
    } catch (const std::exception&) {
      if (printed.empty()) throw;
      throw std::runtime_error(std::string(first_error(printed)));
    }
  }

  // Compiled code writes through raw pointers, so only a run shows whether it keeps state.
  void require_stateless() {
    const c10::InferenceMode inference;
    const auto before = hash_constants(*package_->get_runner());
    try {
      forward(trial_inputs(signature_.inputs, device_));
    } catch (const std::exception& error) {  // the model may want other values
      std::cerr << "warning: a trial run on random inputs failed: " << message_of(error) << '\n';
    }
    const auto after = hash_constants(*package_->get_runner());
    for (const auto& [name, hash] : before) {
      require(after.at(name) == hash, "it writes to '", name, "', so one request would change the ",
              "next. Export a model that returns its new state instead.");
    }
  }

  std::unique_ptr<Package> package_;
  c10::Device device_;
};

}  // namespace

std::unique_ptr<Model> load_package(const std::string& path, const Metadata& metadata,
                                    c10::Device device, int64_t workers) {
  require_hardware(metadata, device);  // loading already runs the package's code
  require(metadata.contains(kSignatureKey),
          "it has no signature, without which a request of the wrong shape would get invented ",
          "values. Add one in Python, with each input's own name, dtype and shape:\n",
          "  encoding_ops.serving.add_signature(", std::quoted(path),
          R"(, {"x": (torch.float32, [torch.export.Dim("batch"), 3, 224, 224])}))");
  const json record = json::parse(metadata.at(kSignatureKey));
  return std::make_unique<PackageModel>(path, record, device, workers);
}

}  // namespace encoding_server
