#include <gtest/gtest.h>

#include <vector>

#include "kernels/detection/gpu/plan.h"
#include "kernels/detection/gpu/region_slice.h"

namespace encoding_ops::kernels::detection {
namespace {

// A box head on the finest level of a feature pyramid.
constexpr BackwardSizes kBoxHead{.channels = 256,
                                 .element_bytes = 4,
                                 .pixels = int64_t{2} * 200 * 304,
                                 .bins = int64_t{1024} * 49,
                                 .regions = 1024,
                                 .terms_per_bin = 16};

TEST(ForwardPlan, SharesABinOnlyIfBinsAreFewAndMayBeLarge) {
  const auto lanes = [](int64_t values, int64_t max_points) {
    return lanes_per_value(
        {.channels = 8, .values = values, .max_points = max_points, .vectorized = true});
  };
  EXPECT_EQ(lanes(1000, 10'000), 32U);
  EXPECT_EQ(lanes(1000, 100), 4U);
  EXPECT_EQ(lanes(1000, 4), 0U);
  EXPECT_EQ(lanes(10'000'000, 10'000), 0U);
}

TEST(ForwardPlan, GivesALaneOneValueIfVectorsWouldNotHelp) {
  EXPECT_EQ(lanes_per_value({1, 10'000'000, 4, false}), 1U);
  EXPECT_EQ(lanes_per_value({64, 10'000'000, 1000, false}), 1U);
  EXPECT_EQ(lanes_per_value({64, int64_t{1} << 31, 1000, false}), 0U);
}

TEST(BackwardPlan, GathersManyChannelsAndScattersFew) {
  BackwardSizes sizes = kBoxHead;
  EXPECT_FALSE(prefers_scatter(sizes));
  sizes.channels = 3;
  EXPECT_TRUE(prefers_scatter(sizes));
}

TEST(BackwardPlan, ScattersIfEveryTileWouldSearchTooManyRegions) {
  EXPECT_TRUE(prefers_scatter({.channels = 64,
                               .element_bytes = 4,
                               .pixels = 2'000'000,
                               .bins = 2'000'000,
                               .regions = 250'000,
                               .terms_per_bin = 4}));
}

TEST(BackwardPlan, SavesMemoryOnAHugeMapOfManyChannels) {
  BackwardSizes sizes = kBoxHead;
  sizes.channels = 32;
  sizes.bins = 1000;
  sizes.pixels = 1 << 22;
  EXPECT_TRUE(prefers_scatter(sizes));
  sizes.pixels = 1 << 26;
  EXPECT_FALSE(prefers_scatter(sizes));
}

TEST(BackwardPlan, BoundsTheSlicesByTheBinsAndTheGpu) {
  EXPECT_EQ(slice_capacity(int64_t{16} * 49, 1), 0);
  EXPECT_EQ(slice_capacity(kBoxHead.bins, 2), 196);
  EXPECT_EQ(slice_capacity(INT32_MAX, 1), kMaxSlices);
  EXPECT_EQ(slice_capacity(INT32_MAX, 16), kMaxSlices / 16);
}

TEST(BackwardPlan, SplitsAverageStripsOnlyIfTheyAreFew) {
  constexpr int kCapacity = 500;
  constexpr int kSamples = kCapacity * kSamplesPerSlice;
  EXPECT_LT(crowded_samples(kCapacity, 10, 2), kSamples / 10);
  EXPECT_GT(crowded_samples(kCapacity, 250, 2), kSamples / 250);
  // plan_slices() has room for only so many crowded strips.
  EXPECT_LE(kSamples / crowded_samples(kCapacity, 100'000, 2), kCapacity / 2);
}

TEST(BackwardPlan, CopiesOnlySumsThatAreZeroedWhole) {
  EXPECT_EQ(copies_of_sums(100, 8, 1'000'000), 8);
  EXPECT_EQ(copies_of_sums(100, 8, 10), 1);
  EXPECT_EQ(copies_of_sums(kMaxZeroedBytes / 8 + 1, 8, INT32_MAX), 1);
}

TEST(BackwardPlan, TakesOnlyANearlyEmptyGradientForSparse) {
  EXPECT_TRUE(is_sparse(2, 25'000, 1'600'000, 71));
  EXPECT_FALSE(is_sparse(500, 25'000, 1'600'000, 71));  // each value would visit every roi
  EXPECT_FALSE(is_sparse(2, 25'000, 1'600'000, 3));     // one thread could outlast the memset
}

TEST(RowBands, CoverTheRowsAndAreNeverEmpty) {
  for (int rows = 1; rows < 100; ++rows) {
    for (const int max_rows : {1, 3, 8, 256}) {
      const RowBands bands(rows, max_rows);
      EXPECT_LE(bands.height, max_rows);
      EXPECT_LT((bands.count - 1) * bands.height, rows);
      EXPECT_GE(bands.count * bands.height, rows);
    }
  }
}

TEST(RegionSlice, EachRegionIsInExactlyOneSlice) {
  constexpr int kGroups = 101;
  for (const int wanted : {1, 2, 3, 17, 31, 32, 33, 64, 100, kMaxSlices}) {
    const int count = RegionSlice::count_up_to(wanted);
    std::vector<unsigned> seen(kGroups);
    for (int index = 0; index < count; ++index) {
      const RegionSlice slice(index, count);
      for (int step = 0; slice.first_group_at(step) < kGroups; ++step) {
        const int group = slice.group_at(step);
        if (group >= kGroups) continue;
        EXPECT_EQ(seen[group] & slice.regions_of(group), 0U) << count;
        seen[group] |= slice.regions_of(group);
      }
    }
    EXPECT_EQ(seen, std::vector<unsigned>(kGroups, ~0U)) << count;
  }
}

}  // namespace
}  // namespace encoding_ops::kernels::detection
