// The operators `encode`, `scaled_l2` and `aggregate`.
//
// Each has a *wide* twin for autocast, which reads a 16-bit x as it is and returns float32.
#include "encoding_ops/encoding.h"

#include "ops/encoding/inner_operators.h"

namespace encoding_ops::ops::encoding {
namespace {

template <typename Backward, typename... Saved>
void set_gradients(Gradients& gradients, const Saved&... saved) {
  const Wanted wanted{gradients.wanted(0), gradients.wanted(1), gradients.wanted(2)};
  std::tie(gradients[0], gradients[1], gradients[2]) =
      call<Backward>(gradients.of_output(), saved..., wanted);
}

// Autocast leaves tensors of several precisions about, of which the kernels take x's and float32.
Tensor to_go_with(const Tensor& x, const Tensor& tensor) {
  if (!x.defined() || !tensor.defined() || tensor.scalar_type() == x.scalar_type()) return tensor;
  return c10::isReducedFloatingType(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
}

template <bool kWide>
struct Encode {
  static constexpr std::string_view kSchema =
      kWide ? "_encode_wide(Tensor x, Tensor codewords, Tensor scale) -> Tensor"
            : "encode(Tensor x, Tensor codewords, Tensor scale) -> Tensor";
  static constexpr auto kComposite = &composite::encode<kWide>;
  static constexpr VmapRule kVmap = fold_unless_parameters_vary;

  template <typename Backend>
  static Tensor run(const Tensor& x, const Tensor& codewords, const Tensor& scale) {
    return encode<Backend>(x, codewords, scale, kWide, /*keeps_distances=*/false).encoded;
  }

  using Saved = Tape<Tensor, Tensor, Tensor, Tensor>;

  static Tensor forward(Saved tape, const Tensor& x, const Tensor& codewords, const Tensor& scale) {
    if (!records_gradient(x, codewords, scale)) return call<Encode>(x, codewords, scale);
    auto [encoded, distances] = call<EncodeTrain>(x, codewords, scale, kWide);
    tape.save(x, codewords, scale, distances);
    return encoded;
  }

  static void backward(Gradients& gradients, const Tensor& x, const Tensor& codewords,
                       const Tensor& scale, const Tensor& distances) {
    set_gradients<EncodeBackward>(gradients, x, codewords, scale, distances);
  }

  static Tensor autocast(const Tensor& x, const Tensor& codewords, const Tensor& scale) {
    return call<Encode<true>>(x, to_go_with(x, codewords), to_go_with(x, scale));
  }
};

template <bool kWide>
struct ScaledL2 {
  static constexpr std::string_view kSchema =
      kWide ? "_scaled_l2_wide(Tensor x, Tensor codewords, Tensor scale) -> Tensor"
            : "scaled_l2(Tensor x, Tensor codewords, Tensor scale) -> Tensor";
  static constexpr auto kComposite = &composite::scaled_l2<kWide>;
  static constexpr VmapRule kVmap = fold_unless_parameters_vary;

  template <typename Backend>
  static Tensor run(const Tensor& x, const Tensor& codewords, const Tensor& scale) {
    const Problem problem(kCheckScaledL2, Features::kLast, x, codewords);
    problem.check_scale(scale);
    Tensor logits = problem.empty(problem.table_sizes(), kWide);
    problem.solve<Backend>(Task::kScaledL2, {.scale = scale}, {.result_table = logits});
    return logits;
  }

  using Saved = Tape<Tensor, Tensor, Tensor>;

  static Tensor forward(Saved tape, const Tensor& x, const Tensor& codewords, const Tensor& scale) {
    tape.save(x, codewords, scale);
    return call<ScaledL2>(x, codewords, scale);
  }

  static void backward(Gradients& gradients, const Tensor& x, const Tensor& codewords,
                       const Tensor& scale) {
    set_gradients<ScaledL2Backward>(gradients, x, codewords, scale);
  }

  static Tensor autocast(const Tensor& x, const Tensor& codewords, const Tensor& scale) {
    return call<ScaledL2<true>>(x, to_go_with(x, codewords), to_go_with(x, scale));
  }
};

template <bool kWide>
struct Aggregate {
  static constexpr std::string_view kSchema =
      kWide ? "_aggregate_wide(Tensor assignments, Tensor x, Tensor codewords) -> Tensor"
            : "aggregate(Tensor assignments, Tensor x, Tensor codewords) -> Tensor";
  static constexpr auto kComposite = &composite::aggregate<kWide>;
  static constexpr VmapRule kVmap = fold_unless_parameters_vary;

  template <typename Backend>
  static Tensor run(const Tensor& assignments, const Tensor& x, const Tensor& codewords) {
    const Problem problem(kCheckAggregate, Features::kLast, x, codewords);
    problem.check("assignments", assignments, problem.table_sizes());
    Tensor encoded = problem.empty(problem.encoded_sizes(), kWide);
    problem.solve<Backend>(Task::kAggregate, {.given_table = assignments}, {.encoded = encoded});
    return encoded;
  }

  using Saved = Tape<Tensor, Tensor, Tensor>;

  static Tensor forward(Saved tape, const Tensor& assignments, const Tensor& x,
                        const Tensor& codewords) {
    tape.save(assignments, x, codewords);
    return call<Aggregate>(assignments, x, codewords);
  }

  static void backward(Gradients& gradients, const Tensor& assignments, const Tensor& x,
                       const Tensor& codewords) {
    set_gradients<AggregateBackward>(gradients, assignments, x, codewords);
  }

  static Tensor autocast(const Tensor& assignments, const Tensor& x, const Tensor& codewords) {
    return call<Aggregate<true>>(to_go_with(x, assignments), x, to_go_with(x, codewords));
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(encoding, library) {
  define<Encode<false>, Encode<true>, EncodeTrain, EncodeBackward>(library);
  define<ScaledL2<false>, ScaledL2<true>, ScaledL2Backward>(library);
  define<Aggregate<false>, Aggregate<true>, AggregateBackward>(library);
}

}  // namespace encoding_ops::ops::encoding

namespace encoding_ops {

at::Tensor encode(const at::Tensor& x, const at::Tensor& codewords, const at::Tensor& scale) {
  return ops::call<ops::encoding::Encode<false>>(x, codewords, scale);
}

at::Tensor scaled_l2(const at::Tensor& x, const at::Tensor& codewords, const at::Tensor& scale) {
  return ops::call<ops::encoding::ScaledL2<false>>(x, codewords, scale);
}

at::Tensor aggregate(const at::Tensor& assignments, const at::Tensor& x,
                     const at::Tensor& codewords) {
  return ops::call<ops::encoding::Aggregate<false>>(assignments, x, codewords);
}

}  // namespace encoding_ops
