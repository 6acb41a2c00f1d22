#include <gtest/gtest.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/correlation/gpu/local/plan.h"
#include "kernels/correlation/gpu/volume/plan.h"

namespace encoding_ops::kernels::correlation {
namespace {

constexpr GpuLimits kH100{132, 227 * 1024, true};
constexpr GpuLimits kGpus[] = {
    kH100, {108, 163 * 1024, true}, {82, 99 * 1024, true}, {40, 64 * 1024, true}, {5, 48 * 1024}};

template <typename T>
class CorrelationPlan : public testing::Test {};
using Dtypes = testing::Types<BFloat16, float, double>;
TYPED_TEST_SUITE(CorrelationPlan, Dtypes);

template <typename T>
VolumeSizes sizes_of(Point frame, Point patch, int spacing, int64_t channels, bool backward) {
  const auto lattices = [&](int size, int entries) {
    return Lattices(
        Axis{.size = size, .outputs = size, .patch = entries, .patch_dilation = spacing});
  };
  return {lattices(frame.y, patch.y),
          lattices(frame.x, patch.x),
          4,
          channels,
          backward,
          false,
          sizeof(T)};
}

TEST(Tiling, GivesEachPixelToOneMmaRowOfOneSubtile) {
  for (const Tiling tiling : {Tiling{2, 2, 2}, {3, 4, 2}, {2, 5, 3}, {0, 7, 4}, {3, 4, 4}}) {
    std::vector<int> owners(tiling.pixels());
    for (int number = 0; number < tiling.pixels(); ++number) {
      const Point place = tiling.place_of(number / kSubtilePixels, number % kSubtilePixels);
      EXPECT_EQ(tiling.subtile_at(place) * kSubtilePixels + tiling.mma_row_at(place), number);
      ++owners.at(tiling.pixel_at(place));
    }
    EXPECT_EQ(std::ranges::count(owners, 1), tiling.pixels());
  }
}

TEST(Lattices, TilesCoverEachPixelOnce) {
  constexpr int kExtent = 4;
  for (const auto& [size, spacing] : {std::pair{1, 1}, {37, 1}, {37, 2}, {48, 5}, {3, 7}}) {
    const Lattices lattices(Axis{.size = size, .patch = 3, .patch_dilation = spacing});
    std::vector<int> owners(size);
    for (int tile = 0; tile < lattices.tiles(kExtent); ++tile) {
      const int first = lattices.first_pixel(tile, kExtent);
      const int points = std::min(lattices.points_before(size, first), kExtent);
      for (int point = 0; point < points; ++point) ++owners.at(first + point * spacing);
    }
    EXPECT_EQ(std::ranges::count(owners, 1), size);
  }
}

template <typename T>
void expect_volume_fits(const VolumeSizes& sizes, const GpuLimits& gpu, Point patch) {
  const VolumePlan plan = plan_volume<T>(sizes, gpu, patch, int64_t{patch.y} * patch.x);
  const auto& [tiling, shared] = plan.block;
  const StagingShape staging(tiling, plan.window);
  EXPECT_LE(shared.bytes, gpu.shared_bytes_per_block);
  EXPECT_LE(shared.partials + staging.elements(tiling.subtiles()) * sizes.element_bytes,
            shared.bytes);
  EXPECT_LE(staging.list_length, tiling.max_keys());
  EXPECT_EQ(plan.channel_chunks, ceil_div(sizes.channels, plan.chunk_channels));
  EXPECT_TRUE(sizes.backward || plan.channel_chunks == 1);
}

TYPED_TEST(CorrelationPlan, VolumeFitsEveryGpu) {
  for (const GpuLimits& gpu : kGpus) {
    for (const Point patch : {Point{1, 1}, {9, 9}, {21, 21}, {1, 81}, {81, 1}, {1000, 3000}}) {
      for (const auto& [frame, channels] : {std::pair{Point{6, 8}, 196}, {{272, 480}, 3}}) {
        for (const bool backward : {false, true}) {
          expect_volume_fits<TypeParam>(sizes_of<TypeParam>(frame, patch, 2, channels, backward),
                                        gpu, patch);
        }
      }
    }
  }
}

TYPED_TEST(CorrelationPlan, VolumeKeepsToTheMaxEntries) {
  const VolumeSizes sizes = sizes_of<TypeParam>({48, 64}, {9, 9}, 1, 8, false);
  for (const int limit : {1, 2, 20, 80}) {
    const Point window = plan_volume<TypeParam>(sizes, kH100, {9, 9}, limit).window;
    EXPECT_LE(window.y * window.x, limit);
  }
}

TEST(VolumePlan, TakesFlowNetCInOneLaunch) {
  const VolumeSizes sizes = sizes_of<float>({48, 64}, {21, 21}, 2, 256, true);
  const Point window = plan_volume<float>(sizes, kH100, {21, 21}, 441).window;
  EXPECT_EQ(window.y * window.x, 441);
}

TYPED_TEST(CorrelationPlan, DotsFitEveryGpu) {
  for (const GpuLimits& gpu : kGpus) {
    for (const int channels : {0, 3, 256, 5000}) {
      for (const int window : {2, 10, 32768}) {
        const auto plan = DotsPlan<TypeParam>::of(gpu, 1, {135, 240}, channels, window);
        EXPECT_LE(plan.shared_bytes(), gpu.shared_bytes_per_block);
        EXPECT_GE(plan.chunk_side, 2);  // or it would have no output
      }
    }
  }
}

TYPED_TEST(CorrelationPlan, GradientsFitEveryGpu) {
  using Plan = GradientPlan<TypeParam>;
  for (const GpuLimits& gpu : kGpus) {
    const Plan plan = Plan::of(gpu, {135, 240}, 600);
    EXPECT_LE(plan.shared_bytes() + Plan::kMaxStaticBytes, gpu.shared_bytes_per_block);
    EXPECT_GE(plan.max_list_length, Plan::kStagePixels);
    EXPECT_EQ(plan.max_list_length % Plan::kStagePixels, 0);
    EXPECT_EQ(plan.channel_chunks, 3);
  }
}

TEST(GradientPlan, SplitsOnlyCoarseLevelsAndOnlyAsMemoryAllows) {
  const int64_t query_tiles = tiles_of({135, 240}).per_image();
  const auto splits = [&](Point frame, int64_t limit) {
    return GradientPlan<float>::with_split_k(kH100, 1, frame, 256, query_tiles, limit).splits;
  };
  EXPECT_EQ(splits({135, 240}, 100), 1);
  EXPECT_EQ(splits({16, 30}, 21), 21);
  EXPECT_EQ(splits({16, 30}, 0), 1);
}

}  // namespace
}  // namespace encoding_ops::kernels::correlation
