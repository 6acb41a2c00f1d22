// The operators that training with encode, scaled_l2 and aggregate comes down to. Compiled and
// exported models name them. A gradient that is not wanted is undefined.
#pragma once

#include "ops/core/operator.h"
#include "ops/encoding/composites.h"
#include "ops/encoding/problem.h"

namespace encoding_ops::ops::encoding {

using ThreeGradients = std::tuple<Tensor, Tensor, Tensor>;

// The inner operators report errors under the name that the user called.
inline constexpr Checks kCheckEncode("encode");
inline constexpr Checks kCheckScaledL2("scaled_l2");
inline constexpr Checks kCheckAggregate("aggregate");

// All images share the codewords and the scale. So vmap cannot fold samples that have their own, or
// that each want their own gradient of them.
inline Fold fold_unless_parameters_vary(VmapCall& call) {
  const std::optional<size_t> mask = call.stacked.find("wanted");
  for (const std::string_view name : {"codewords", "scale"}) {
    const std::optional<size_t> index = call.stacked.find(name);
    if (!index) continue;
    // A backward operator's first argument has no place in the mask.
    const bool is_wanted = mask && call.stacked.arguments[*mask].toBoolList()[*index - 1];
    if (call.batched[*index] || is_wanted) return Fold::kNone;
    call.shared.set(*index);
  }
  return Fold::kIntoBatch;
}

template <typename Backend>
Results encode(const Tensor& x, const Tensor& codewords, const Tensor& scale, bool wide,
               bool keeps_distances) {
  const Problem problem(kCheckEncode, Features::kSecond, x, codewords);
  problem.check_scale(scale);
  Results results{.encoded = problem.empty(problem.encoded_sizes(), wide)};
  if (keeps_distances) results.result_table = problem.empty(problem.table_sizes(), /*wide=*/true);
  problem.solve<Backend>(Task::kEncode, {.scale = scale}, results);
  return results;
}

struct EncodeTrain {
  static constexpr std::string_view kSchema =
      "_encode_train(Tensor x, Tensor codewords, Tensor scale, bool wide) "
      "-> (Tensor encoded, Tensor distances)";
  static constexpr auto kComposite = &composite::encode_train;
  static constexpr VmapRule kVmap = fold_unless_parameters_vary;

  template <typename Backend>
  static std::tuple<Tensor, Tensor> run(const Tensor& x, const Tensor& codewords,
                                        const Tensor& scale, bool wide) {
    const Results results = encode<Backend>(x, codewords, scale, wide, /*keeps_distances=*/true);
    return {results.encoded, results.result_table};
  }
};

struct EncodeBackward {
  static constexpr std::string_view kSchema =
      "_encode_backward(Tensor grad_output, Tensor x, Tensor codewords, Tensor scale, "
      "Tensor distances, bool[3] wanted) -> (Tensor, Tensor, Tensor)";
  static constexpr auto kComposite = &composite::encode_backward;
  static constexpr VmapRule kVmap = fold_unless_parameters_vary;

  template <typename Backend>
  static ThreeGradients run(const Tensor& grad_output, const Tensor& x, const Tensor& codewords,
                            const Tensor& scale, const Tensor& distances, Wanted wanted) {
    const Problem problem(kCheckEncode, Features::kSecond, x, codewords);
    problem.check_scale(scale);
    problem.check("distances", distances, problem.table_sizes());
    problem.check("grad_output", grad_output, problem.encoded_sizes());
    const Results results = problem.gradients_with(scale, wanted);
    problem.solve<Backend>(Task::kEncodeBackward,
                           {.scale = scale, .given_table = distances, .grad_encoded = grad_output},
                           results);
    return {results.grad_x, results.grad_codewords, results.grad_scale};
  }
};

struct ScaledL2Backward {
  static constexpr std::string_view kSchema =
      "_scaled_l2_backward(Tensor grad_output, Tensor x, Tensor codewords, Tensor scale, "
      "bool[3] wanted) -> (Tensor, Tensor, Tensor)";
  static constexpr auto kComposite = &composite::scaled_l2_backward;
  static constexpr VmapRule kVmap = fold_unless_parameters_vary;

  template <typename Backend>
  static ThreeGradients run(const Tensor& grad_output, const Tensor& x, const Tensor& codewords,
                            const Tensor& scale, Wanted wanted) {
    const Problem problem(kCheckScaledL2, Features::kLast, x, codewords);
    problem.check_scale(scale);
    problem.check("grad_output", grad_output, problem.table_sizes());
    const Results results = problem.gradients_with(scale, wanted);
    problem.solve<Backend>(Task::kScaledL2Backward, {.scale = scale, .given_table = grad_output},
                           results);
    return {results.grad_x, results.grad_codewords, results.grad_scale};
  }
};

struct AggregateBackward {
  static constexpr std::string_view kSchema =
      "_aggregate_backward(Tensor grad_output, Tensor assignments, Tensor x, Tensor codewords, "
      "bool[3] wanted) -> (Tensor, Tensor, Tensor)";
  static constexpr auto kComposite = &composite::aggregate_backward;
  static constexpr VmapRule kVmap = fold_unless_parameters_vary;

  template <typename Backend>
  static ThreeGradients run(const Tensor& grad_output, const Tensor& assignments, const Tensor& x,
                            const Tensor& codewords, Wanted wanted) {
    const Problem problem(kCheckAggregate, Features::kLast, x, codewords);
    problem.check("assignments", assignments, problem.table_sizes());
    problem.check("grad_output", grad_output, problem.encoded_sizes());
    const Results results{.result_table = Problem::gradient_for(assignments, wanted[0]),
                          .grad_x = problem.gradient_for_x(wanted[1]),
                          .grad_codewords = Problem::gradient_for(codewords, wanted[2])};
    problem.solve<Backend>(Task::kAggregateBackward,
                           {.given_table = assignments, .grad_encoded = grad_output}, results);
    return {results.result_table, results.grad_x, results.grad_codewords};
  }
};

}  // namespace encoding_ops::ops::encoding
