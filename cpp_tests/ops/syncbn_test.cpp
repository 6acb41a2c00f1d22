#include <ATen/autocast_mode.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include <fstream>
#include <string>

#include "encoding_ops/encoding_ops.h"
#include "on_each_device.h"

namespace encoding_ops {
namespace {

class Syncbn : public OnEachDevice {};
RUN_ON_EACH_DEVICE(Syncbn);

TEST_P(Syncbn, TrainsAndUpdatesRunningTensors) {
  const at::Tensor x = column({0, 2, 4, 6}).requires_grad_();
  const at::Tensor mean = vector({0});
  const at::Tensor variance = vector({1});
  const at::Tensor y = syncbn_forward(x, {}, {}, mean, variance);
  y[0].sum().backward();
  EXPECT_TRUE(near(y, {-1.3416, -0.4472, 0.4472, 1.3416}));
  EXPECT_TRUE(near(x.grad(), {0.1342, -0.1789, -0.0447, 0.0894}));
  EXPECT_TRUE(near(at::cat({mean, variance}), {0.3, 1.5667}));
}

TEST_P(Syncbn, FusesResidualAndActivation) {
  const at::Tensor residual = column({-5, 1}).requires_grad_();
  const at::Tensor y = syncbn_forward(column({3, 5}), vector({3}), {}, vector({1}), vector({4}),
                                      {.training = false, .activation = "relu"}, residual);
  y.sum().backward();
  EXPECT_TRUE(near(y, {0, 7}));
  EXPECT_TRUE(near(residual.grad(), {0, 1}));
}

TEST_P(Syncbn, WorksInPlace) {
  at::Tensor x = column({-1, 1});
  const at::Tensor weight = vector({-2}).requires_grad_();
  EXPECT_TRUE(syncbn_forward_(x, weight, {}, {}, {}, {.activation = "leaky_relu"}).is_same(x));
  x.sum().backward();
  EXPECT_TRUE(near(x, {2, -0.02}));
  EXPECT_TRUE(near(weight.grad(), {-0.99}));
}

TEST_P(Syncbn, AutocastCastsTheResidual) {
  const at::Tensor x = column({-1, 1}).to(at::kBFloat16);
  const at::Tensor residual = column({4, 8});
  EXPECT_THROW(syncbn_forward(x, {}, {}, {}, {}, {}, residual), c10::Error);
  at::autocast::set_autocast_enabled(GetParam(), true);
  const at::Tensor y = syncbn_forward(x, {}, {}, {}, {}, {}, residual);
  at::autocast::set_autocast_enabled(GetParam(), false);
  EXPECT_EQ(y.scalar_type(), at::kBFloat16);
  EXPECT_TRUE(near(y, {3, 9}));
}

TEST_P(Syncbn, RunsFromTorchScriptInInferenceMode) {
  const auto graph = std::make_shared<torch::jit::Graph>();
  torch::jit::Value* none = graph->insertConstant(c10::IValue());
  graph->registerOutput(graph->insert(c10::Symbol::fromQualString("encoding::syncbn_forward"),
                                      {graph->addInput(), none, none, none, none}));
  const c10::InferenceMode inference;
  torch::jit::Stack stack{column({1, 3})};
  torch::jit::GraphExecutor(graph, "normalize").run(stack);
  EXPECT_TRUE(near(stack.back().toTensor(), {-1, 1}));
}

TEST_P(Syncbn, MomentsAndTheirGradient) {
  const at::Tensor x = column({1, 3}).requires_grad_();
  const auto [mean, mean_square] = moments(x);
  (mean + mean_square).sum().backward();
  EXPECT_TRUE(near(at::cat({mean, mean_square}), {2, 5}));
  EXPECT_TRUE(near(x.grad(), {1.5, 3.5}));
}

TEST(Process, HasOurLibraryAndNoPython) {
  std::ifstream maps("/proc/self/maps");
  std::string mapped;
  std::getline(maps, mapped, '\0');
  EXPECT_TRUE(mapped.find("libencoding_ops.so") != std::string::npos);
  EXPECT_TRUE(mapped.find("libpython") == std::string::npos);
  EXPECT_TRUE(mapped.find("libtorch_python") == std::string::npos);
}

}  // namespace
}  // namespace encoding_ops
