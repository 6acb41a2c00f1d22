// The operator `ms_deform_attn`.
#pragma once

#include "ops/core/gradients.h"
#include "ops/core/operator.h"
#include "ops/deformable/composites.h"
#include "ops/deformable/limits.h"
#include "ops/deformable/rows.h"

namespace encoding_ops::ops::deformable {

// The checked arguments.
class Attention {
 public:
  static constexpr Checks kCheck{"ms_deform_attn"};

  Attention(const Tensor& value, const Tensor& shapes, const Tensor& starts,
            const Tensor& locations, const Tensor& weights)
      : value_(value), shapes_(shapes), starts_(starts), locations_(locations), weights_(weights) {
    kCheck("value", value).floating().rank(4);
    kCheck("spatial_shapes", shapes).indices().device_of(value).rank(2);
    const c10::SymInt levels = shapes.sym_size(0);
    kCheck("spatial_shapes", shapes).shape({levels, 2});
    kCheck("level_start_index", starts).indices().device_of(value).shape({levels});
    kCheck("sampling_locations", locations).mixes_with(value).rank(6);
    const c10::SymDimVector samples{value.sym_size(0),     locations.sym_size(1),
                                    value.sym_size(2),     levels,
                                    locations.sym_size(4), 2};
    kCheck("sampling_locations", locations).shape(samples);
    kCheck("attention_weights", weights)
        .mixes_with(value)
        .shape(c10::SymIntArrayRef(samples).slice(0, 5));

    kCheck.require(known_product(value.sym_size(1)) < kMaxCount &&
                       known_product(value.sym_size(2), value.sym_size(3)) < kMaxChannels,
                   "value", "of fewer than 2^31 pixels and 2^24 channels in all heads", "shape ",
                   value.sym_sizes());
    kCheck.require(known_product(samples[1], levels, samples[4]) < kMaxCount, "sampling_locations",
                   "of fewer than 2^31 samples for each image and head", "shape ",
                   locations.sym_sizes());
  }

  template <typename Backend>
  [[nodiscard]] Tensor forward() const {
    if constexpr (kComputes<Backend>) {
      if (has_terms()) return gathered<Backend>();
    }
    Tensor output = empty_output(output_sizes(), value_.options());
    if constexpr (kComputes<Backend>) output.zero_();
    return output;
  }

  template <typename Backend>
  [[nodiscard]] std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad_output,
                                                            bool wants_value, bool wants_locations,
                                                            bool wants_weights) const {
    kCheck("grad_output", grad_output)
        .device_of(value_)
        .dtype(value_.scalar_type())
        .shape(output_sizes());
    const Tensor grad_locations = empty_gradient(locations_, wants_locations);
    const Tensor grad_weights = empty_gradient(weights_, wants_weights);
    if constexpr (kComputes<Backend>) {
      if (has_terms()) {
        return {differentiate<Backend>(grad_output, wants_value, grad_locations, grad_weights),
                grad_locations, grad_weights};
      }
    }
    const Tensor grad_value = empty_gradient(value_, wants_value);
    if constexpr (kComputes<Backend>) need_kernel(true, grad_value, grad_locations, grad_weights);
    return {grad_value, grad_locations, grad_weights};
  }

 private:
  // Dense copies of the small arguments, where they need them.
  struct Dense {
    Tensor shapes;
    Tensor starts;
    Tensor locations;
    Tensor weights;
  };

  [[nodiscard]] Dense dense() const {
    const Tensor locations = locations_.contiguous();
    return {shapes_.to(at::kLong).contiguous(), starts_.to(at::kLong).contiguous(),
            kernels::is_aligned(locations.const_data_ptr()) ? locations : locations.clone(),
            weights_.contiguous()};
  }

  [[nodiscard]] c10::SymDimVector output_sizes() const {
    return {value_.sym_size(0), locations_.sym_size(1), value_.sym_size(2) * value_.sym_size(3)};
  }
  [[nodiscard]] std::array<int64_t, 4> row_sizes() const {
    return {value_.size(0), locations_.size(1), value_.size(2), value_.size(3)};
  }
  [[nodiscard]] bool has_terms() const { return value_.numel() > 0 && weights_.numel() > 0; }

  template <typename Real>
  static kernels::AnyView<Real, 1> flattened(const Tensor& tensor) {
    return any_view<Real, 1>(tensor.defined() ? tensor.view(-1) : tensor);
  }

  template <typename Real>
  [[nodiscard]] AttentionSamples<Real> samples(const Dense& dense,
                                               const Tensor& grad_locations = {},
                                               const Tensor& grad_weights = {}) const {
    const auto size = [&](int dim) { return static_cast<int>(weights_.size(dim)); };
    return {.sizes = {weights_.size(0), size(1), size(2), size(3), size(4)},
            .pixels = static_cast<int>(value_.size(1)),
            .shapes = data<const int64_t>(dense.shapes),
            .starts = data<const int64_t>(dense.starts),
            .locations = flattened<const Real>(dense.locations),
            .weights = flattened<const Real>(dense.weights),
            .grad_locations = flattened<Real>(grad_locations),
            .grad_weights = flattened<Real>(grad_weights)};
  }

  template <typename Backend>
  [[nodiscard]] Tensor gathered() const {
    const Backend backend(value_);
    const Dense arguments = dense();
    const Tensor map = as_rows(value_, value_.scalar_type());
    const bool is_padded = map.size(3) != value_.size(3);
    Tensor output = empty_output(output_sizes(), value_.options());
    const Tensor rows = is_padded ? empty_rows(row_sizes(), value_.options()) : output;
    dispatch_floating(value_, [&]<typename T>() {
      gather(backend.context(), samples<kernels::Compute<T>>(arguments), view<const T, 4>(map),
             data<T>(rows));
    });
    if (is_padded) output.view(row_sizes()).copy_(without_padding(rows, value_.size(3)));
    return output;
  }

  // Fills the samples' gradients, and returns that of `value`.
  template <typename Backend>
  [[nodiscard]] Tensor differentiate(const Tensor& grad_output, bool wants_value,
                                     const Tensor& grad_locations,
                                     const Tensor& grad_weights) const {
    const Backend backend(value_);
    const Dense arguments = dense();
    const at::ScalarType dtype = value_.scalar_type();
    const Tensor grad_rows = as_rows(grad_output.reshape(row_sizes()), dtype);
    Tensor sums;
    dispatch_floating(value_, [&]<typename T>() {
      using Real = kernels::Compute<T>;
      const auto located = samples<Real>(arguments, grad_locations, grad_weights);
      if (grad_locations.defined() || grad_weights.defined()) {
        sample_gradients(backend.context(), located, view<const T, 4>(as_rows(value_, dtype)),
                         data<const T>(grad_rows));
      }
      if (!wants_value) return;
      if constexpr (std::is_same_v<Backend, Cuda> && sizeof(T) == 2) {
        if (has_few_samples(located.sizes, value_.size(1), value_.size(3)) &&
            !backend.context().deterministic) {
          sums = empty_rows(value_.sizes(), value_.options());
          return scatter_few(backend.context(), located, data<const T>(grad_rows),
                             view<T, 4>(sums));
        }
      }
      sums = empty_rows(value_.sizes(), value_.options().dtype(kDtype<Real>)).zero_();
      scatter(backend.context(), located, data<const T>(grad_rows), view<Real, 4>(sums));
    });
    if (!wants_value || (sums.sizes() == value_.sizes() && sums.scalar_type() == dtype))
      return sums;
    return empty_gradient(value_, true).copy_(without_padding(sums, value_.size(3)));
  }

  const Tensor& value_;
  const Tensor& shapes_;
  const Tensor& starts_;
  const Tensor& locations_;
  const Tensor& weights_;
};

// All images share the levels, so vmap cannot fold samples that have their own. The backward
// operator has no composite to run instead.
inline Fold fold_unless_levels_vary(VmapCall& call) {
  for (const std::string_view name : {"spatial_shapes", "level_start_index"}) {
    const size_t index = call.stacked.index(name);
    if (call.batched[index]) return call.stacked.find("wanted") ? Fold::kLoop : Fold::kNone;
    call.shared.set(index);
  }
  return Fold::kIntoBatch;
}

struct MsDeformAttnBackward {
  static constexpr std::string_view kSchema =
      "_ms_deform_attn_backward(Tensor grad_output, Tensor value, Tensor spatial_shapes, "
      "Tensor level_start_index, Tensor sampling_locations, Tensor attention_weights, "
      "bool[3] wanted) "
      "-> (Tensor grad_value, Tensor grad_sampling_locations, Tensor grad_attention_weights)";

  template <typename Backend>
  static std::tuple<Tensor, Tensor, Tensor> run(const Tensor& grad_output, const Tensor& value,
                                                const Tensor& shapes, const Tensor& starts,
                                                const Tensor& locations, const Tensor& weights,
                                                std::array<bool, 3> wanted) {
    return Attention(value, shapes, starts, locations, weights)
        .backward<Backend>(grad_output, wanted[0], wanted[1], wanted[2]);
  }
};

struct MsDeformAttn {
  static constexpr std::string_view kSchema =
      "ms_deform_attn(Tensor value, Tensor spatial_shapes, Tensor level_start_index, "
      "Tensor sampling_locations, Tensor attention_weights) -> Tensor";
  using Backward = MsDeformAttnBackward;
  static constexpr auto kComposite = &composite::ms_deform_attn;
  static constexpr VmapRule kVmap = fold_unless_levels_vary;
  enum Argument : uint8_t { kValue = 0, kLocations = 3, kWeights = 4 };

  template <typename Backend>
  static Tensor run(const Tensor& value, const Tensor& shapes, const Tensor& starts,
                    const Tensor& locations, const Tensor& weights) {
    return Attention(value, shapes, starts, locations, weights).forward<Backend>();
  }

  using Saved = Tape<Tensor, Tensor, Tensor, Tensor, Tensor>;

  static Tensor forward(Saved tape, const Tensor& value, const Tensor& shapes, const Tensor& starts,
                        const Tensor& locations, const Tensor& weights) {
    tape.save(value, shapes, starts, locations, weights);
    return call<MsDeformAttn>(value, shapes, starts, locations, weights);
  }

  static void backward(Gradients& gradients, const Tensor& value, const Tensor& shapes,
                       const Tensor& starts, const Tensor& locations, const Tensor& weights) {
    const std::array wanted{gradients.wanted(kValue), gradients.wanted(kLocations),
                            gradients.wanted(kWeights)};
    std::tie(gradients[kValue], gradients[kLocations], gradients[kWeights]) =
        call<Backward>(gradients.of_output(), value, shapes, starts, locations, weights, wanted);
  }
};

}  // namespace encoding_ops::ops::deformable
