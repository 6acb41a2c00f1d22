// The weighted mean of the votes. A pixel's four votes are equal, so it casts only the first, and
// each result is then a sum over two rows and two columns of *tallies*: minus the weighted flow in
// two planes, and the weight in a third.
#pragma once

#include "kernels/core/gpu/float_accumulator.cuh"
#include "kernels/interpolation/gpu/fill.cuh"
#include "kernels/interpolation/gpu/sources.cuh"
#include "kernels/interpolation/gpu/voters.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

inline constexpr int kTallies = 3;

template <typename Real>
__device__ __forceinline__ Real vote(const Motion<Real>& motion, Real weight, int plane) {
  return plane < 2 ? -weight * motion.along[plane] : weight;
}

template <typename Real>
__global__ void __launch_bounds__(kPatchThreads)
    vote_kernel(const Patches patches, const Electorate<Real> voters, const View<Real, 4> tallies) {
  const PatchThread thread(patches);
  for_each_voter(thread, voters, [&](int n, const Voter<Real>& voter) {
    if (!voter.landing.takes_part) return;
    const Point target = voter.landing.corner();
    Real votes[kTallies];
#pragma unroll
    for (int c = 0; c < kTallies; ++c) votes[c] = vote(voter.landing.motion, voter.weight, c);
    add_weighted(is_far(thread.pixel(n), target), thread.plane(tallies) + thread.place(target),
                 tallies.strides[1], votes);
  });
}

template <typename Real>
__global__ void __launch_bounds__(kTileThreads)
    vote_in_order_kernel(const PixelTiles tiles, const Electorate<Real> voters,
                         const Sources sources, const View<Real, 4> tallies) {
  const TileThread thread = tiles.own();
  const int image = sources.first_image + thread.image;
  Real sums[kTallies] = {};
  sources.gather(thread.image, thread.pixel, thread.has_pixel, {thread.pixel, thread.pixel}, sums,
                 [&](Real(&to)[kTallies], Point, Point source) {
                   const Motion<Real> motion = voters.flow.load(image, source);
                   Real weight[1] = {1};
                   load_pixel(voters.weights, image, source, weight);
#pragma unroll
                   for (int c = 0; c < kTallies; ++c) to[c] += vote(motion, weight[0], c);
                 });
  if (!thread.has_pixel) return;
#pragma unroll
  for (int c = 0; c < kTallies; ++c) tallies(image, c, thread.pixel.y, thread.pixel.x) = sums[c];
}

template <typename Real>
__global__ void __launch_bounds__(kPatchThreads)
    mean_kernel(const Patches patches, const View<const Real, 4> tallies, const AnyMap<Real> output,
                const View<Real, 4> totals, const Donors donors) {
  const PatchThread thread(patches);
  const Point first = thread.pixel(0);
  // The clamp gives the last row and column a second vote of their own.
  const Real own_votes = first.x == thread.frame.x - 1 ? 2 : 1;
  Real rows[kTallies][kPatchRows + 1];  // from the one above
#pragma unroll
  for (int c = 0; c < kTallies; ++c) {
#pragma unroll
    for (int n = 0; n <= kPatchRows; ++n) {
      const int y = first.y + n - 1;
      const bool exists = y >= 0 && y < thread.frame.y;
      const Real* const at = thread.plane(tallies, c) + thread.place({exists ? y : 0, first.x});
      rows[c][n] =
          load_or_zero(exists && first.x > 0, at - 1) + own_votes * load_or_zero(exists, at);
    }
  }

  Real means[kPatchRows][2];
  bool is_donor[kPatchRows];
  for_each_row([&](int n) {
    const Real own_row = thread.pixel(n).y == thread.frame.y - 1 ? 2 : 1;
    const auto sum = [&](int c) { return rows[c][n] + own_row * rows[c][n + 1]; };
    const Real total = sum(2);
    is_donor[n] = thread.has_pixel(n) && !is_hole(total);
#pragma unroll
    for (int c = 0; c < 2; ++c) means[n][c] = is_donor[n] ? sum(c) / total : 0;
    store_if(thread.has_pixel(n), thread.plane(totals) + thread.place(thread.pixel(n)), total);
  });
  thread.store(output, means);
  if (donors) record_donors(thread, is_donor, donors);
}

// `output` is absent unless the weights' gradient is wanted.
template <typename Real>
__global__ void __launch_bounds__(kTileThreads)
    mean_backward_kernel(const PixelTiles tiles, const Electorate<Real> voters,
                         const AnyMap<const Real> output, const View<const Real, 4> totals,
                         const ProjectionGradients<Real> gradients) {
  const TileThread thread = tiles.own();
  if (!thread.has_pixel) return;
  const Motion<Real> motion = voters.flow.load(thread.image, thread.pixel);
  Real weight[1] = {1};
  load_pixel(voters.weights, thread.image, thread.pixel, weight);
  const auto landing = voters.land(thread.pixel, motion, true);
  const auto target = [&](int j, int i) {
    return Point{min(landing.y.cell + j, tiles.frame().y - 1),
                 min(landing.x.cell + i, tiles.frame().x - 1)};
  };
  const auto load_corners = [&](const AnyMap<const Real>& map, auto& to) {
    with_element(map, thread.image, 0, landing.corner(), [&](const auto* first) {
      for_each_corner([&](int j, int i) {
        const Point step = target(j, i) - landing.corner();
        const auto* const at = first + (step.y ? map.stride(2) : 0) + (step.x ? map.stride(3) : 0);
#pragma unroll
        for (int c = 0; c < 2; ++c) to[j][i][c] = widen(at[c * map.stride(1)]);
      });
    });
  };

  Real total[2][2];
  Real incoming[2][2][2] = {};
  Real mean[2][2][2] = {};
  for_each_corner([&](int j, int i) {
    const Point at = target(j, i);
    total[j][i] = plane_of(totals, thread.image)[as_index(at.y * tiles.frame().x + at.x)];
  });
  load_corners(output, mean);
  load_corners(gradients.of_output, incoming);

  Real of_flow[2] = {};
  Real of_weight[1] = {};
  for_each_corner([&](int j, int i) {
    if (!landing.takes_part || is_hole(total[j][i])) return;
    const Real share = quotient(weight[0], total[j][i]);
    Real dot = 0;
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      of_flow[c] -= share * incoming[j][i][c];
      dot += incoming[j][i][c] * (motion.along[c] + mean[j][i][c]);
    }
    of_weight[0] -= quotient(dot, total[j][i]);
  });
  store_pixel(gradients.of_flow, thread.image, thread.pixel, of_flow);
  store_pixel(gradients.of_inv_depth, thread.image, thread.pixel, of_weight);
}

template <typename Real>
void elect(const CudaContext& context, const Electorate<Real>& voters, const View<Real, 4>& output,
           const View<Real, 4>& totals, const Donors& donors) {
  const int64_t images = output.sizes[0];
  const Point frame = frame_of(output);
  const Patches patches(images, frame);
  const auto tallies = scratch_map<Real>(context, images, kTallies, frame);
  if (context.deterministic) {
    with_sources(context, voters, images, frame, [&](const Sources& sources) {
      const PixelTiles tiles(sources.images, frame, 1, 1);
      launch(context, vote_in_order_kernel<Real>, tiles.shape(), tiles, voters, sources, tallies);
    });
  } else {
    zeroed(context, tallies.data, images * tallies.strides[0]);
    launch(context, vote_kernel<Real>, patches.shape(), patches, voters, tallies);
  }
  launch(context, mean_kernel<Real>, patches.shape(), patches, tallies.as_const(), output, totals,
         donors);
}

template <typename Real>
void elect_backward(const CudaContext& context, const Electorate<Real>& voters,
                    const View<const Real, 4>& output, const View<const Real, 4>& totals,
                    const ProjectionGradients<Real>& gradients) {
  const auto tiles = PixelTiles::with_all_channels(totals);
  launch(context, mean_backward_kernel<Real>, tiles.shape(), tiles, voters,
         gradients.of_inv_depth ? output : View<const Real, 4>{}, totals, gradients);
}

}  // namespace encoding_ops::kernels::interpolation::gpu
