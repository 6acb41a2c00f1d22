// This family's operators that are not linear, in stock operators (ops/core/composite.h).
#pragma once

#include <cmath>
#include <limits>
#include <string_view>

#include "kernels/interpolation/splat.h"
#include "ops/core/composite.h"

namespace encoding_ops::ops::composite {

inline Tensor is_inside(const Positions& at, const Tensor& map) {
  return (at.y >= 0) & (at.y <= map.sym_size(2) - 1) & (at.x >= 0) & (at.x <= map.sym_size(3) - 1);
}

// Each pixel of `values` goes to its target, or is dropped if that is outside. `reduce` combines
// those that meet with `initial`, and is one of scatter_reduce's.
inline Tensor send_to(const Pixels& targets, const Tensor& values, std::string_view reduce = "sum",
                      const at::Scalar& initial = 0) {
  const c10::SymInt height = values.sym_size(2);
  const c10::SymInt width = values.sym_size(3);
  const Tensor padded = values.new_full_symint(
      {values.sym_size(0), values.sym_size(1), height + 2, width + 2}, initial);
  const Tensor index = targets.moved(1, 1).index_into(padded).flatten(2);
  const Tensor flat = reduce == "sum"
                          ? padded.flatten(2).scatter_add(2, index, values.flatten(2))
                          : padded.flatten(2).scatter_reduce(2, index, values.flatten(2), reduce);
  return flat.reshape_symint(padded.sym_sizes())
      .narrow_symint(2, 1, height)
      .narrow_symint(3, 1, width);
}

// The other channels over the last, and 0 where `is_empty`.
inline Tensor over_last_channel(const Tensor& sums, const Tensor& is_empty) {
  const Tensor divisor = where(~is_empty, sums.narrow(1, -1, 1), 1);
  return where(~is_empty, sums.slice(1, 0, -1) / divisor, 0);
}

inline Tensor flow_warp(const Tensor& input, const Tensor& flow) {
  const Positions at = Positions::after(widened(flow));
  const Tensor reads =
      (at.y >= 0) & (at.y < input.sym_size(2)) & (at.x >= 0) & (at.x < input.sym_size(3));
  return where(reads, Corners(at.only(reads)).interpolate_clamped(widened(input)), 0)
      .to(input.scalar_type());
}

inline Tensor filter_interpolation(const Tensor& input, const Tensor& flow, const Tensor& filter) {
  const auto taps = static_cast<double>(filter.sym_size(1).guard_int(__FILE__, __LINE__));
  const int64_t side = std::llround(std::sqrt(taps));
  const int64_t half = side / 2;
  const Tensor image = widened(input);
  const Positions at = Positions::after(widened(flow));
  const auto [twice_v, twice_u] = Positions::of(widened(flow).abs() * 2);
  const Tensor is_active =
      is_inside(at, input) & (twice_v < input.sym_size(2)) & (twice_u < input.sym_size(3));
  const Corners corners(at.only(is_active));
  const Tensor weights = where(is_active, widened(filter), 0);
  Tensor sum;
  for (int64_t tap = 0; tap < side * side; ++tap) {
    const int64_t row = tap / side;
    const int64_t column = tap % side;
    const Tensor term = corners.weight(row < half ? 0 : 1, column < half ? 0 : 1) *
                        weights.narrow(1, tap, 1) *
                        read_clamped(image, corners.first.moved(row + 1 - half, column + 1 - half));
    sum = tap == 0 ? term : sum + term;
  }
  return where(is_active, sum, image).to(input.scalar_type());
}

// For each target, the largest metric among the pixels that reach it with a weight above 0.
inline Tensor largest_metric(const Corners& corners, const Tensor& metric) {
  constexpr double kNone = -std::numeric_limits<double>::infinity();
  Tensor largest;
  for (int corner = 0; corner < 4; ++corner) {
    const Tensor reaching = where(corners.weight(corner / 2, corner % 2) > 0, metric, kNone);
    const Tensor here =
        send_to(corners.first.moved(corner / 2, corner % 2), reaching, "amax", kNone);
    largest = corner == 0 ? here : largest.maximum(here);
  }
  return where(largest > kNone, largest, 0);
}

inline Tensor softsplat(const Tensor& input, const Tensor& flow, const OptionalTensor& given_metric,
                        std::string_view mode) {
  const Positions at = Positions::after(widened(flow));
  const Tensor takes_part =
      (at.y >= -1) & (at.y < input.sym_size(2)) & (at.x >= -1) & (at.x < input.sym_size(3));
  const Corners corners(at.only(takes_part));
  Tensor values = where(takes_part, widened(input), 0);
  if (mode != "sum") values = at::cat({values, takes_part.to(values.scalar_type())}, 1);
  Tensor metric = given_metric.value_or(Tensor());
  if (metric.defined()) metric = where(takes_part, widened(metric), 0);
  std::optional<ZeroPadded> largest;
  if (mode == "soft") largest.emplace(largest_metric(corners, metric.detach()));

  const Tensor sums = Corners::sum([&](int row, int column) {
    const Pixels targets = corners.first.moved(row, column);
    Tensor mass = corners.weight(row, column);
    if (mode == "linear") mass = mass * metric;
    if (largest) {
      using kernels::interpolation::kMaxExponent;
      const double most =
          metric.scalar_type() == at::kDouble ? kMaxExponent<double> : kMaxExponent<float>;
      mass = mass * (metric - (*largest)(targets)).clamp_max(most).exp();
    }
    return send_to(targets, mass * values);
  });
  return (mode == "sum" ? sums : over_last_channel(sums, sums.narrow(1, -1, 1) == 0))
      .to(input.scalar_type());
}

inline Tensor separable_conv_flow(const Tensor& vertical, const Tensor& horizontal) {
  const auto centroid = [](const Tensor& filter) {
    constexpr double kMarker = -2000;
    const Tensor has_mass = filter.sum(1, /*keepdim=*/true).abs() > 0;
    const Tensor taps = where(has_mass, filter, 1);
    const Tensor offsets =
        (indices_along(filter, 1, filter.scalar_type()) * 2 - (filter.sym_size(1) - 1)) / 2;
    return where(has_mass, (taps * offsets).sum(1, true) / taps.sum(1, true), kMarker);
  };
  return at::cat({centroid(widened(horizontal)), centroid(widened(vertical))}, 1)
      .to(vertical.scalar_type());
}

// A projected flow, which is 0 in its holes.
struct Projected {
  Tensor flow;
  Tensor is_hole;
};

inline Projected project_mean(const Tensor& flow, const Pixels& first, const Tensor& weights) {
  // A pixel that does not vote stays outside the map.
  const Tensor votes = at::cat({-weights * flow, weights}, 1);
  const Tensor sums = Corners::sum([&](int down, int right) {
    const auto [row, column] = first.moved(down, right);
    return send_to({row.clamp_max(flow.sym_size(2) - 1), column.clamp_max(flow.sym_size(3) - 1)},
                   votes);
  });
  const Tensor is_hole = sums.narrow(1, -1, 1) <= 0;
  return {over_last_channel(sums, is_hole), is_hole};
}

inline Projected project_nearest(const Tensor& flow, const Pixels& targets,
                                 const Tensor& inv_depth) {
  const Tensor bids = where(inv_depth > 0, inv_depth.detach(), 0);
  const Tensor best = send_to(targets, bids, "amax");
  const Tensor leads = (bids > 0) & (bids == ZeroPadded(best)(targets));
  const Tensor pixel =
      Pixels{indices_along(flow, 2, at::kLong), indices_along(flow, 3, at::kLong)}.flat_in(flow);
  constexpr int64_t kNobody = std::numeric_limits<int32_t>::max();
  const Tensor winners = send_to(targets, where(leads, pixel, kNobody), "amin", kNobody);
  const Tensor wins = leads & (pixel == ZeroPadded(winners)(targets));
  return {send_to(targets, where(wins, -flow, 0)), best == 0};
}

// Each line's pixels that are no holes are packed to its front. A hole with n of them before it
// then finds its donors at n and n + 1, counting from 1. ONNX has no cummax to do this with.
inline Tensor with_filled_holes(const Projected& projected) {
  const auto& [flow, is_hole] = projected;
  const Tensor counted = at::cat({flow, (~is_hole).to(flow.scalar_type())}, 1);
  const auto donors_along = [&](int64_t dim) {
    const Tensor rank = (~is_hole).to(at::kLong).cumsum(dim).expand_as(counted);
    c10::SymDimVector sizes(counted.sym_sizes());
    sizes[dim] += 2;
    const Tensor packed = counted.new_zeros_symint(sizes).scatter_add(dim, rank, counted);
    return packed.gather(dim, rank) + packed.gather(dim, rank + 1);
  };
  const Tensor sums = donors_along(2) + donors_along(3);
  return where(projected.is_hole, over_last_channel(sums, sums.narrow(1, -1, 1) == 0),
               projected.flow);
}

// In the compute dtype.
inline Tensor project_flow(const Tensor& given_flow, const OptionalTensor& inv_depth, bool nearest,
                           bool fill_holes) {
  const Positions at = Positions::after(widened(given_flow));
  const Tensor votes = is_inside(at, given_flow);
  const Tensor flow = where(votes, widened(given_flow), 0);
  const Pixels first = Corners(at.only(votes)).first;
  const Tensor weights = inv_depth && inv_depth->defined() ? where(votes, widened(*inv_depth), 0)
                                                           : votes.to(flow.scalar_type());
  const Projected projected =
      nearest ? project_nearest(flow, first, weights) : project_mean(flow, first, weights);
  return fill_holes ? with_filled_holes(projected) : projected.flow;
}

inline Tensor flow_projection(const Tensor& flow, bool fill_holes) {
  return project_flow(flow, std::nullopt, false, fill_holes).to(flow.scalar_type());
}

template <bool kNearest>
Tensor depth_projection(const Tensor& flow, const Tensor& inv_depth, bool fill_holes) {
  return project_flow(flow, inv_depth, kNearest, fill_holes).to(flow.scalar_type());
}

}  // namespace encoding_ops::ops::composite
