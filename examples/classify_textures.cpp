// Runs the model that train_textures.py saved, with no Python, on larger crops than it was trained
// on, and checks it against Python's answers. It names nothing of encoding-ops: linking the library
// is what registers the operators.
#include <ATen/Context.h>
#include <torch/csrc/jit/serialization/import.h>

#include <exception>
#include <iostream>
#include <string>

namespace {

constexpr double kTolerance = 1e-4;

bool agrees_with_python(const std::string& model_path, const std::string& held_out_path) {
  const c10::InferenceMode inference;
  const torch::jit::Module held_out = torch::jit::load(held_out_path);
  const at::Tensor images = held_out.attr("images").toTensor();
  const at::Tensor labels = held_out.attr("labels").toTensor();
  const at::Tensor expected = held_out.attr("logits").toTensor();
  const int64_t training_crop = held_out.attr("training_crop").toInt();

  // Python's logits were computed in full float32 too.
  at::globalContext().setAllowTF32CuDNN(false);
  torch::jit::Module model = torch::jit::load(model_path, images.device());
  const at::Tensor logits = model.forward({images}).toTensor();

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
    std::cerr << "usage: classify_textures MODEL.pt HELD_OUT.pt\n";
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
