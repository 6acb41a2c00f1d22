// encode, scaled_l2, aggregate and their gradients: parameters and launchers.
//
// With the residual r = x[b, i] - c[k], and G the gradient of the encoded output E, all six tasks
// are made of the same four steps:
//
//   project      for each (b, i, k), the distance |r|², or <G[b, k], r> in a task that has G
//   weigh        for each (b, i), an assignment and a weight for each codeword (weights.h)
//   pool         E = Σ weight * r, or dc = -Σ (weight * r + assignment * G), over positions
//   backproject  dx = Σ (weight * r + assignment * G), over codewords
//
// r is never formed. Expanded (centre.h), all steps but weighing are GEMMs. No sum uses atomics, so
// results always repeat bit for bit.
#pragma once

#include <cstdint>

#include "kernels/core/context.h"
#include "kernels/core/view.h"

namespace encoding_ops::kernels::encoding {

enum class Task : uint8_t {
  kEncode,
  kEncodeBackward,
  kScaledL2,
  kScaledL2Backward,
  kAggregate,
  kAggregateBackward,
};

// No size is zero.
struct Sizes {
  int64_t images = 0;     // B
  int64_t positions = 0;  // N
  int64_t features = 0;   // D
  int64_t codewords = 0;  // K
};

// Tensors that a task does not have, and results that are not wanted, are absent. All are
// contiguous except x, grad_x, scale and given_table. The codewords and G are aligned to 16 bytes.
// A *table* has an entry for each position and codeword.
template <typename T>
struct Params {
  Task task = Task::kEncode;
  Sizes sizes;
  View<const T, 3> x;  // (B, N, D), dense, with either N or D innermost
  MixedView<const T, 2> codewords;
  MixedView<const T, 1> scale;
  // (B, N, K): encode's saved distances, the gradient of scaled_l2's result, or assignments.
  MixedView<const T, 3> given_table;
  MixedView<const T, 3> grad_encoded;  // G

  // (B, N, K): the distances to save, scaled_l2's result, or the assignments' gradient.
  MixedView<T, 3> result_table;
  MixedView<T, 3> encoded;  // E
  View<T, 3> grad_x;        // laid out like x
  MixedView<T, 2> grad_codewords;
  MixedView<T, 1> grad_scale;

  // NCHW has the positions innermost, and NHWC the features.
  [[nodiscard]] ENCODING_HOST_DEVICE bool is_nchw() const { return x.strides[2] != 1; }
};

template <typename T>
void run(const CpuContext& context, const Params<T>& params);
template <typename T>
void run(const CudaContext& context, const Params<T>& params);

ENCODING_HOST_DEVICE constexpr bool is_backward(Task task) {
  return task != Task::kEncode && task != Task::kScaledL2 && task != Task::kAggregate;
}

ENCODING_HOST_DEVICE constexpr bool has_softmax(Task task) {
  return task == Task::kEncode || task == Task::kEncodeBackward;
}

ENCODING_HOST_DEVICE constexpr bool writes_table(Task task) {
  return task == Task::kEncode || task == Task::kScaledL2 || task == Task::kAggregateBackward;
}

// Calls use.operator()<kTask>(), for a kernel that needs the task at compile time.
template <typename Use>
auto with_task(Task task, const Use& use) {
  switch (task) {
    case Task::kEncode:
      return use.template operator()<Task::kEncode>();
    case Task::kEncodeBackward:
      return use.template operator()<Task::kEncodeBackward>();
    case Task::kScaledL2:
      return use.template operator()<Task::kScaledL2>();
    case Task::kScaledL2Backward:
      return use.template operator()<Task::kScaledL2Backward>();
    case Task::kAggregate:
      return use.template operator()<Task::kAggregate>();
    case Task::kAggregateBackward:
      break;
  }
  return use.template operator()<Task::kAggregateBackward>();
}

// The steps that are needed for the results that the caller wants.
struct Steps {
  bool projects = false;
  bool has_gradient = false;  // G exists, and the projections are <G, r>
  bool has_weights = false;   // the term weight * r exists
  bool pools = false;
  bool backprojects = false;

  // With all results wanted.
  ENCODING_HOST_DEVICE static constexpr Steps of(Task task) {
    return {.projects = task != Task::kAggregate,
            .has_gradient = task == Task::kEncodeBackward || task == Task::kAggregateBackward,
            .has_weights = task != Task::kScaledL2 && task != Task::kAggregateBackward,
            .pools = task != Task::kScaledL2,
            .backprojects = is_backward(task)};
  }

  // A caller that knows the task at compile time passes it, so that most of this folds away.
  template <typename T>
  ENCODING_HOST_DEVICE static Steps of(const Params<T>& p, Task task) {
    Steps steps = of(task);
    if (!is_backward(task)) return steps;
    steps.projects = task == Task::kEncodeBackward || p.result_table || p.grad_scale;
    steps.pools = static_cast<bool>(p.grad_codewords);
    steps.backprojects = static_cast<bool>(p.grad_x);
    return steps;
  }
  template <typename T>
  static Steps of(const Params<T>& p) {
    return of(p, p.task);
  }

  [[nodiscard]] ENCODING_HOST_DEVICE bool reads_x() const { return projects || has_weights; }
};

}  // namespace encoding_ops::kernels::encoding
