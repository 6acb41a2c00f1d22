#pragma once

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <vector>

// A fixture whose tests run on the CPU, and on a GPU if there is one.
class OnEachDevice : public testing::TestWithParam<at::DeviceType> {
 protected:
  void SetUp() override {
    if (GetParam() != at::kCUDA) return;
#ifdef ENCODING_OPS_WITH_CUDA
    if (at::getNumGPUs() == 0) GTEST_SKIP() << "CUDA test: there is no GPU";
#else
    GTEST_SKIP() << "CUDA test: the library was built without CUDA";
#endif
  }

  static at::Tensor vector(const std::vector<float>& values) {
    return at::tensor(values).to(GetParam());
  }

  // The values as the one channel of an (N, 1) tensor.
  static at::Tensor column(const std::vector<float>& values) { return vector(values).unsqueeze(1); }

  static testing::AssertionResult near(const at::Tensor& got, const std::vector<float>& expected) {
    const at::Tensor values = got.detach().flatten().to(at::kFloat);
    if (values.allclose(vector(expected), /*rtol=*/0, /*atol=*/1e-3))
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "got " << values;
  }
};

#define RUN_ON_EACH_DEVICE(Fixture)                                         \
  INSTANTIATE_TEST_SUITE_P(, Fixture, testing::Values(at::kCPU, at::kCUDA), \
                           testing::PrintToStringParamName())
