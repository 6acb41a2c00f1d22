// Stands for an existing server, which is linked to libtorch but not to encoding-ops.
//   other_server MODEL [LIBRARY_TO_DLOPEN]
#include <ATen/ops/ones.h>
#include <dlfcn.h>
#include <torch/csrc/jit/serialization/import.h>

#include <exception>
#include <iostream>

int main(int argc, char** argv) {
  if (argc > 2 && dlopen(argv[2], RTLD_NOW) == nullptr) return 2;
  try {
    const at::Tensor ones = at::ones({1, 2, 4, 4});
    std::cout << torch::jit::load(argv[1]).forward({ones, ones}).toTensor().max().item<float>();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what();
    return 1;
  }
}
