// Launches a kernel as the library does, and prints the error. It stands in for a whole build
// for the wrong GPU. With an argument, it acts as if the launch had returned that status.
#include <cstdlib>
#include <exception>
#include <iostream>

#include "kernels/core/gpu/launch.cuh"

__global__ void do_nothing(int /*unused*/) {}

int main(int count, char** arguments) {
  using namespace encoding_ops::kernels;
  try {
    const CudaContext context;
    if (count > 1) check_cuda(context, static_cast<cudaError_t>(std::atoi(arguments[1])), "act");
    launch(context, do_nothing, LaunchShape{.blocks = 1, .threads = 1}, 0);
  } catch (const std::exception& error) {
    std::cerr << error.what();
    return 1;
  }
}
