#include <gtest/gtest.h>

#include <algorithm>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "kernels/encoding/gpu/direct/plan.h"
#include "kernels/encoding/gpu/fused/plan.h"
#include "kernels/encoding/rectify.h"

namespace encoding_ops::kernels::encoding {
namespace {

constexpr GpuLimits kH100{132, 227 * 1024, true};
constexpr GpuLimits kA100{108, 163 * 1024, true};
constexpr GpuLimits kRtx3090{82, 99 * 1024, true};
using Forward = FusedTraits<BFloat16, Task::kEncode, true, 64>;
using Backward = FusedTraits<BFloat16, Task::kEncodeBackward, true, 64>;

// The block that takes each tile, walking as the kernel does.
std::vector<int> owners_of_tiles(const FusedPlan& plan, int images) {
  std::vector<int> owners(static_cast<size_t>(images) * plan.tiles_per_image, -1);
  for (int block = 0; block < plan.blocks; ++block) {
    const auto range = plan.range(block);
    EXPECT_GE(range.count, 1);
    EXPECT_LE(range.count, plan.units_per_block);
    for (int n = 0; n < range.count; ++n) {
      const int tile = range.first_tile + n * range.stride;
      EXPECT_TRUE(range.stride == 1 || tile < plan.tiles_per_image);
      EXPECT_EQ(std::exchange(owners.at(range.image * plan.tiles_per_image + tile), block), -1);
    }
  }
  return owners;
}

void expect_tiling(const FusedPlan& plan, int images) {
  const std::vector<int> owners = owners_of_tiles(plan, images);
  auto first = owners.begin();
  for (int image = 0; image < images; ++image, first += plan.tiles_per_image) {
    // The sums of an image are gathered from exactly these blocks.
    const std::set<int> blocks(first, first + plan.tiles_per_image);
    EXPECT_EQ(*first, plan.first_block(image));
    EXPECT_EQ(*blocks.begin(), plan.first_block(image));
    EXPECT_EQ(*blocks.rbegin(), plan.last_block(image));
    EXPECT_EQ(blocks.size(), plan.last_block(image) - plan.first_block(image) + 1);
  }
}

template <typename Traits>
void expect_every_tile_in_one_block() {
  for (const GpuLimits gpu : {kH100, kA100, kRtx3090, GpuLimits{5, 227 * 1024, true}}) {
    for (const int images : {1, 2, 3, 16, 67, 133, 1000}) {
      for (const int positions : {1, 32, 33, 121, 250, 3600, 9409}) {
        SCOPED_TRACE(testing::Message() << images << " images of " << positions);
        const auto plan =
            plan_fused<Traits>({images, positions, 512, 32}, gpu).value_or(FusedPlan{});
        EXPECT_LE(plan.blocks, gpu.multiprocessors);
        EXPECT_LE(plan.shared.bytes, gpu.shared_bytes_per_block);
        ASSERT_GE(plan.shared.stages, 1);
        expect_tiling(plan, images);
      }
    }
  }
}

TEST(FusedPlan, GivesEveryTileToOneBlock) {
  expect_every_tile_in_one_block<Forward>();
  expect_every_tile_in_one_block<Backward>();
}

template <typename Traits>
void expect_to_fit(const GpuLimits& gpu, int positions) {
  const Sizes sizes{300, positions, int64_t{kFusedWarps} * Traits::kSlice, 32};
  const SharedPlan shared = plan_fused<Traits>(sizes, gpu).value_or(FusedPlan{}).shared;
  ASSERT_GE(shared.stages, 1);
  const int stages_end = Traits::kStagesOffset + shared.stages * Traits::kStageBytes;
  const int staging_end = shared.staging_offset + kFusedWarps * Traits::kStagingBytes;
  EXPECT_GE(shared.staging_offset, Traits::kProjectionsOffset);
  EXPECT_EQ(shared.staging_offset % 16, 0);
  EXPECT_EQ(shared.staging_overlaps_stages, shared.staging_offset < stages_end);
  const int end = std::max(stages_end, staging_end);
  EXPECT_TRUE(shared.stash_offset == 0 || shared.stash_offset == end);
  EXPECT_EQ(shared.bytes, end + (shared.stash_offset > 0 ? Traits::kStashBytes : 0));
  EXPECT_LE(shared.bytes, gpu.shared_bytes_per_block);
}

template <typename T, bool kExact, Task... kTasks>
void expect_tasks_to_fit() {
  for (const GpuLimits gpu : {kH100, kA100, kRtx3090}) {
    for (const int positions : {1, 33, 3600}) {
      (expect_to_fit<FusedTraits<T, kTasks, true, 16, kExact>>(gpu, positions), ...);
      (expect_to_fit<FusedTraits<T, kTasks, true, 64, kExact>>(gpu, positions), ...);
      (expect_to_fit<FusedTraits<T, kTasks, false, 64, kExact>>(gpu, positions), ...);
    }
  }
}

TEST(FusedPlan, FitsEveryTaskInto99Kilobytes) {
  using enum Task;
  expect_tasks_to_fit<float, false, kEncode, kEncodeBackward, kAggregate, kAggregateBackward>();
  expect_tasks_to_fit<Half, false, kScaledL2, kScaledL2Backward, kEncodeBackward, kAggregate>();
  expect_tasks_to_fit<BFloat16, true, kEncodeBackward, kAggregate, kAggregateBackward>();
}

TEST(FusedPlan, KeepsSmallImagesWhole) {
  EXPECT_FALSE(
      plan_fused<Forward>({300, 20, 512, 32}, kH100).value_or(FusedPlan{}).splits_images());
  EXPECT_TRUE(plan_fused<Forward>({2, 3600, 512, 32}, kH100).value_or(FusedPlan{}).splits_images());
}

TEST(FusedPlan, GivesEachSplitImageItsOwnPartials) {
  for (const int positions : {1, 121, 250, 3600, 9409}) {
    for (const int images : {2, 16, 67, 300}) {
      const auto plan =
          plan_fused<Forward>({images, positions, 512, 32}, kH100).value_or(FusedPlan{});
      std::set<int> taken;
      for (int image = 0; image < images; ++image) {
        const int first = plan.first_block(image);
        const int last = plan.last_block(image);
        for (int block = first; block <= last && first < last; ++block) {
          const int partial = plan.forward_partial(block, block == first);
          EXPECT_TRUE(partial < plan.partials && taken.insert(partial).second);
        }
      }
    }
  }
}

TEST(FusedPlan, GivesEachImageOfEachBlockItsOwnAssignmentTotals) {
  for (const int positions : {1, 121, 3600}) {
    for (const int images : {1, 16, 300}) {
      const auto plan =
          plan_fused<Backward>({images, positions, 512, 32}, kH100).value_or(FusedPlan{});
      int64_t free_from = 0;
      for (int image = 0; image < images; ++image) {
        for (int block = plan.first_block(image); block <= plan.last_block(image); ++block) {
          EXPECT_GE(FusedPlan::assignment_totals_offset(image, block), free_from);
          free_from = FusedPlan::assignment_totals_offset(image, block) + kFusedCodewords;
        }
      }
      EXPECT_LE(free_from, FusedPlan::assignment_totals_offset(images, plan.blocks));
    }
  }
}

TEST(FusedPlan, FillsTheGpuWithOneImage) {
  EXPECT_GE(plan_fused<Forward>({1, 3600, 512, 32}, kH100).value_or(FusedPlan{}).blocks, 113);
}

TEST(FusedPlan, DeclinesWhatDoesNotFit) {
  EXPECT_FALSE(plan_fused<Forward>({2, 100, 512, 32}, {82, 64 * 1024, true}));
  EXPECT_FALSE(plan_fused<Forward>({1, int64_t{1} << 31, 512, 32}, kH100));
}

TEST(DirectPlan, GivesEveryValueOfTheCodewordsALane) {
  for (int codewords = 1; codewords <= 33; ++codewords) {
    for (int features = 1; features <= 65; ++features) {
      const std::optional<DirectPlan> plan =
          plan_direct(Task::kEncode, {1, 1, features, codewords});
      EXPECT_TRUE(plan || codewords > 32 || features > 16);
      if (!plan) continue;
      EXPECT_GE(plan->codeword_lanes, std::max(codewords, plan->lane_features));
      EXPECT_GE(plan->subwarp_size / plan->codeword_lanes * plan->lane_features, features);
      EXPECT_EQ(plan->subwarp_size * plan->positions_per_pass(), kWarpSize);
    }
  }
}

void expect_border_holds_every_other_factor(const Axis& rows, const Axis& columns) {
  const Window window{rows, columns};
  const Border border(window);
  std::set<std::pair<int64_t, int64_t>> pixels;
  for (int64_t n = 0; n < border.size(); ++n) {
    EXPECT_TRUE(pixels.emplace(border[n].y, border[n].x).second);
  }
  for (int64_t y = 0; y < rows.inner_size() + rows.border_size(); ++y) {
    for (int64_t x = 0; x < columns.inner_size() + columns.border_size(); ++x) {
      EXPECT_TRUE(pixels.erase({y, x}) == 1 || window.factor<float>({y, x}) == 1);
    }
  }
  EXPECT_TRUE(pixels.empty());
}

TEST(Border, HoldsEachPixelWhoseFactorIsNotOne) {
  // input, output, kernel, stride, padding, dilation
  const std::vector<Axis> axes{{9, 9, 3, 1, 1, 1}, {14, 7, 7, 2, 3, 1}, {6, 6, 3, 1, 4, 4},
                               {5, 3, 3, 1, 0, 1}, {1, 7, 3, 1, 4, 1},  {12, 12, 5, 1, 4, 2}};
  for (const Axis& rows : axes) {
    for (const Axis& columns : axes) expect_border_holds_every_other_factor(rows, columns);
  }
}

}  // namespace
}  // namespace encoding_ops::kernels::encoding
