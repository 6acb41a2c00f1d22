// A user's program: it calls an operator through the public header, and its backward pass.
#include <ATen/ops/tensor.h>
#include <encoding_ops/encoding_ops.h>

#include <exception>
#include <iostream>

int main() try {
  const at::Tensor x = at::tensor({1.0F, 3.0F}).requires_grad_();
  const auto [mean, mean_square] = encoding_ops::moments(x.view({2, 1}));
  mean_square.backward();
  std::cout << "mean " << mean.item<float>() << ", gradient " << x.grad()[0].item<float>() << ' '
            << x.grad()[1].item<float>() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
