// Runs the model that train_textures.py saved, with no Python, on larger crops than it was trained
// on, and checks it against Python's answers. It names nothing of encoding-ops: linking the library
// is what registers the operators.
#include <ATen/Context.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <exception>
#include <fstream>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

namespace {

constexpr double kTolerance = 1e-4;

c10::impl::GenericDict load_dictionary(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file, "cannot open ", path);
  return torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}}).toGenericDict();
}

at::Tensor classify(const std::string& model_path, const at::Tensor& images) {
  if (model_path.ends_with(".pt2")) {
    return torch::inductor::AOTIModelPackageLoader(model_path).run({images}).front();
  }
  return torch::jit::load(model_path, images.device()).forward({images}).toTensor();
}

bool agrees_with_python(const std::string& model_path, const std::string& held_out_path) {
  const c10::InferenceMode inference;
  const c10::impl::GenericDict held_out = load_dictionary(held_out_path);
  const at::Tensor images = held_out.at("images").toTensor();
  const at::Tensor labels = held_out.at("labels").toTensor();
  const at::Tensor expected = held_out.at("logits").toTensor();
  const int64_t training_crop = held_out.at("training_crop").toInt();

  // Python's logits were computed in full float32 too.
  at::globalContext().setAllowTF32CuDNN(false);
  const at::Tensor logits = classify(model_path, images);

  const auto correct = logits.argmax(1).eq(labels).sum().item<int64_t>();
  const auto difference = logits.sub(expected).abs().max().item<double>();
  std::cout << "C++ on " << images.device() << ": " << correct << " of " << labels.numel()
            << " held-out crops right, at " << images.size(2) << " pixels after training at "
            << training_crop << "\nLogits differ from Python's by at most " << difference << '\n';
  return difference <= kTolerance;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: classify_textures MODEL.pt|MODEL.pt2 HELD_OUT.pt\n";
    return 2;
  }
  try {
    const bool agrees = agrees_with_python(argv[1], argv[2]);
    std::cout << (agrees ? "C++ and Python agree.\n" : "C++ and Python DISAGREE.\n");
    return agrees ? 0 : 1;
  } catch (const c10::Error& error) {
    std::cerr << "classify_textures: " << error.what_without_backtrace() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "classify_textures: " << error.what() << '\n';
  }
  return 1;
}
