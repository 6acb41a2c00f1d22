// AOTInductor packages.
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <string_view>

#include "runtime/cerr_capture.h"
#include "runtime/model.h"
#include "runtime/package_inputs.h"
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
    specs.push_back({entry.at("name"), false, entry.at("datatype"), std::move(dimensions)});
  }
  return specs;
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the model's arguments
size_t leaf_count(const json& tree) {
  size_t count = tree.at("type").is_null() ? 1 : 0;
  for (const json& child : tree.at("children_spec")) count += leaf_count(child);
  return count;
}

// A package tells how its tensors are nested, as a serialized pytree.
std::vector<TensorSpec> numbered_specs(const std::string& pytree, std::string (*name)(size_t)) {
  std::vector<TensorSpec> specs(leaf_count(json::parse(pytree).at(1)));
  for (size_t position = 0; position < specs.size(); ++position) {
    specs[position].name = name(position);
  }
  return specs;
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
  PackageModel(const std::string& path, c10::Device device, size_t runners)
      : package_(open_package<Package>(path, device, runners)), device_(device) {
    auto metadata = package_->get_metadata();
    const std::string compiled_for = metadata["AOTI_DEVICE_KEY"];
    if (c10::Device(compiled_for).type() != device.type()) {
      throw std::runtime_error(
          concat("it was compiled for ", compiled_for, ", but --device is ", device));
    }

    signature_.platform = "pytorch_aotinductor";
    if (metadata.contains(kSignatureKey)) {
      const json recorded = json::parse(metadata[kSignatureKey]);
      signature_.inputs = recorded_specs(recorded.at("inputs"));
      signature_.outputs = recorded_specs(recorded.at("outputs"));
    } else {
      const std::vector<std::string> pytrees = package_->get_call_spec();
      signature_.inputs = numbered_specs(pytrees.at(0), input_name);
      signature_.outputs = numbered_specs(pytrees.at(1), output_name);
      read_expected_inputs(path, signature_.inputs);
      std::cerr << "warning: " << path
                << " has no signature, so some wrong shapes go unnoticed and "
                << "can crash the server. Make it with encoding_ops.serving.package.\n";
    }
  }

  [[nodiscard]] const Signature& signature() const override { return signature_; }

  std::vector<Tensor> run(const Arguments& arguments) override {
    std::vector<at::Tensor> inputs;
    for (const Tensor* argument : arguments) inputs.push_back(to_device(*argument, device_));
    const std::vector<at::Tensor> results = forward(inputs);
    if (results.size() != signature_.outputs.size()) {
      throw Refusal(Status::kInternalError, "the package returned ", results.size(),
                    " tensors, but declares ", signature_.outputs.size(),
                    "; a model that writes to a parameter does so");
    }
    std::vector<Tensor> outputs;
    outputs.reserve(results.size());
    for (const at::Tensor& result : results) {
      outputs.push_back(to_host(signature_.outputs.at(outputs.size()).name, result));
    }
    return outputs;
  }

 private:
  std::vector<at::Tensor> forward(const std::vector<at::Tensor>& inputs) {
    const CerrCapture printed;
    try {
      return package_->run(inputs);
    } catch (const std::exception&) {
      if (printed.text().empty()) throw;
      throw std::runtime_error(std::string(first_error(printed.text())));
    }
  }

  std::unique_ptr<Package> package_;
  c10::Device device_;
  Signature signature_;
};

}  // namespace

std::unique_ptr<Model> load_package(const std::string& path, c10::Device device, int64_t workers) {
  CerrCapture::install();
  return std::make_unique<PackageModel>(path, device, workers);
}

}  // namespace encoding_server
