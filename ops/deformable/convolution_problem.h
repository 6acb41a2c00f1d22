// The checked arguments of `deform_conv2d`.
#pragma once

#include "ops/core/map_checks.h"
#include "ops/deformable/limits.h"
#include "ops/deformable/rows.h"

namespace encoding_ops::ops::deformable {

using Pair = at::IntArrayRef;

// Those that are not wanted stay undefined.
struct ConvolutionGradients {
  Tensor input;
  Tensor offset;
  Tensor weight;
  Tensor mask;
};

struct WantedGradients {
  bool input;
  bool offset;
  bool weight;
  bool mask;

  [[nodiscard]] bool of_samples() const { return offset || mask; }
};

struct Convolution {
  static constexpr Checks kCheck{"deform_conv2d"};

  const Tensor& input;
  const Tensor& offset;
  const Tensor& weight;
  Tensor bias;  // these two may be undefined
  Pair stride;
  Pair padding;
  Pair dilation;
  Tensor mask;

  void check() const {
    check_feature_map(kCheck, "input", input);
    kCheck.require(known_product(input.sym_size(1)) < kMaxChannels, "input",
                   "of fewer than 2^24 channels", "shape ", input.sym_sizes());
    check_setting("stride", stride, 1);
    check_setting("padding", padding, 0);
    check_setting("dilation", dilation, 1);
    check_weight();
    const OptionalTensor given(bias);
    kCheck("bias", given).device_of(input).dtype(input.scalar_type()).shape({weight.sym_size(0)});
    check_samples();
  }

  [[nodiscard]] c10::SymDimVector output_sizes() const {
    return {input.sym_size(0), weight.sym_size(0), offset.sym_size(2), offset.sym_size(3)};
  }

  // The rest is for real tensors that passed check().

  [[nodiscard]] bool has_terms() const { return input.numel() > 0 && weight.numel() > 0; }
  [[nodiscard]] int64_t points() const { return weight.size(2) * weight.size(3); }
  [[nodiscard]] int64_t heads() const { return offset.size(1) / 2 / points(); }
  [[nodiscard]] int64_t groups() const { return input.size(1) / weight.size(1); }

  // For the output's rows from `first_row` on, to which the four tensors have been cut.
  template <typename Real>
  [[nodiscard]] ConvolutionSamples<Real> samples(int64_t first_row, const Tensor& offsets,
                                                 const Tensor& masks, const Tensor& grad_offset,
                                                 const Tensor& grad_mask) const {
    const auto point = [](int64_t y, int64_t x) {
      return kernels::Point{static_cast<int>(y), static_cast<int>(x)};
    };
    return {.window = {.size = point(weight.size(2), weight.size(3)),
                       .stride = point(stride[0], stride[1]),
                       .padding = point(padding[0] - first_row * stride[0], padding[1]),
                       .dilation = point(dilation[0], dilation[1])},
            .input_frame = point(input.size(2), input.size(3)),
            .offset = any_map<const Real>(offsets),
            .mask = any_map<const Real>(masks),
            .grad_offset = any_map<Real>(grad_offset),
            .grad_mask = any_map<Real>(grad_mask)};
  }

 private:
  static bool divides(const c10::SymInt& part, const c10::SymInt& whole) {
    return expect(part.sym_gt(0)) && expect((whole % part).sym_eq(0));
  }

  static void check_setting(std::string_view name, Pair values, int64_t least) {
    kCheck.require(values.size() == 2, name, "two integers", values);
    for (const int64_t value : values) check_range(kCheck, name, value, least, kernels::kMaxSide);
  }

  void check_weight() const {
    kCheck("weight", weight).device_of(input).dtype(input.scalar_type()).rank(4);
    const c10::SymIntArrayRef sizes = weight.sym_sizes();
    const c10::SymInt channels = input.sym_size(1);
    if (!divides(sizes[1], channels) || !divides(channels / sizes[1], sizes[0])) {
      kCheck.fail(
          "weight",
          c10::str("of shape [groups * n, ", channels, " / groups, kH, kW] for some groups"),
          sizes);
    }
    kCheck.require(expect(sizes[2].sym_gt(0)) && expect(sizes[3].sym_gt(0)), "weight",
                   "of at least one row and column", "shape ", sizes);
    kCheck.require(known_product(sizes[0]) < kMaxChannels &&
                       known_product(channels, sizes[2], sizes[3]) < kMaxChannels,
                   "weight", "of fewer than 2^24 outputs, and 2^24 values in a window of the input",
                   "shape ", sizes);
  }

  [[nodiscard]] c10::SymInt output_side(int axis) const {
    const c10::SymInt padded = input.sym_size(2 + axis) + 2 * padding[axis];
    const c10::SymInt reach = (weight.sym_size(2 + axis) - 1) * dilation[axis] + 1;
    kCheck.require(known_product(padded) <= kernels::kMaxSide, "padding",
                   "such that the padded input has sides below 2^29", padding);
    if (!expect(padded.sym_ge(reach))) {
      kCheck.fail("input",
                  c10::str("at least ", reach, axis == 0 ? " high" : " wide", " once padded"),
                  "shape ", input.sym_sizes());
    }
    return (padded - reach) / stride[axis] + 1;
  }

  void check_samples() const {
    const c10::SymInt height = output_side(0);
    const c10::SymInt width = output_side(1);
    const c10::SymInt points = weight.sym_size(2) * weight.sym_size(3);
    kCheck("offset", offset).mixes_with(input).rank(4);
    const c10::SymInt channels = offset.sym_size(1);
    if (!divides(2 * points, channels) || !divides(channels / (2 * points), input.sym_size(1))) {
      kCheck.fail("offset",
                  c10::str("of ", 2 * points, " channels for each of some groups that divide the ",
                           input.sym_size(1), " of input"),
                  "shape ", offset.sym_sizes());
    }
    kCheck("offset", offset).shape({input.sym_size(0), channels, height, width});
    kCheck.require(known_product(points, height, width) < kMaxCount, "offset",
                   "of fewer than 2^31 samples for each image and group", "shape ",
                   offset.sym_sizes());
    const OptionalTensor given(mask);
    kCheck("mask", given).mixes_with(input).shape({input.sym_size(0), channels / 2, height, width});
  }
};

}  // namespace encoding_ops::ops::deformable
