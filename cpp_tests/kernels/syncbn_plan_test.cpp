// The GPU's indexing and launch plans, checked on the host.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "kernels/syncbn/gpu/indexer.h"
#include "kernels/syncbn/gpu/schedule.h"

namespace encoding_ops::kernels::syncbn {
namespace {

constexpr int kVecSize = 8;
constexpr int kThreads = 32;

// Counts a visit to each element of a vector, which must belong to the thread's channels.
template <typename Indexer>
void visit_vector(const Geometry& geometry, const Indexer& indexer,
                  const typename Indexer::Cursor& cursor, int64_t first_column,
                  std::vector<int>& visits) {
  const ElementMask mask = indexer.mask(cursor);
  ASSERT_TRUE(!indexer.aligned() || indexer.offset(cursor) % kVecSize == 0);
  ASSERT_GE(indexer.offset(cursor), 0);
  ASSERT_EQ(indexer.is_full(cursor), std::popcount(mask.bits) == kVecSize);
  for (int i = 0; i < kVecSize; ++i) {
    if (!mask.contains(i)) continue;
    const int64_t element = indexer.offset(cursor) + i;
    ++visits.at(element);
    ASSERT_EQ(element / geometry.length % geometry.channels,
              indexer.channel_of(first_column + i % Indexer::kChannelsPerThread));
  }
}

// Threads go up and then back down.
template <typename Indexer>
void visit_twice(const Geometry& geometry, const Indexer& indexer, std::vector<int>& visits) {
  for (int64_t slice = 0; slice < indexer.num_slices(); ++slice) {
    for (int thread = 0; thread < kThreads; ++thread) {
      const int64_t column =
          (slice * indexer.width() + thread % indexer.width()) * Indexer::kChannelsPerThread;
      auto cursor = indexer.at(slice, thread);
      for (int64_t vector = thread; vector < indexer.num_vectors(); vector += kThreads) {
        ASSERT_EQ(indexer.offset(cursor), indexer.offset(indexer.at(slice, vector)));
        visit_vector(geometry, indexer, cursor, column, visits);
        indexer.advance(cursor, indexer.stride(kThreads));
      }
      for (int64_t vector = thread; vector < indexer.num_vectors(); vector += kThreads) {
        indexer.advance(cursor, indexer.stride(-kThreads));
        visit_vector(geometry, indexer, cursor, column, visits);
      }
    }
  }
}

template <typename... Indexers>
void expect_tiling(const Geometry& geometry, const Indexers&... indexers) {
  std::vector<int> visits(geometry.elements());
  (visit_twice(geometry, indexers, visits), ...);
  EXPECT_EQ(std::ranges::count(visits, 2), geometry.elements());
}

TEST(Indexer, NchwVectorsTileTheTensor) {
  for (const int64_t length : {0, 2, 3, 8, 12, 49, 196, 2047, 2048, 2049, 2056, 9409}) {
    SCOPED_TRACE(length);
    const Geometry geometry{.rows = 7, .channels = 11, .length = length};
    expect_tiling(geometry, NchwIndexer<kVecSize, uint32_t>(geometry));
    expect_tiling(geometry, NchwIndexer<kVecSize, uint64_t>(geometry));
  }
}

TEST(Indexer, NhwcVectorsTileTheTensor) {
  for (const int64_t channels : {1, 3, 8, 18, 64, 88, 131}) {
    for (const int width : {1, 2, 4, 8}) {
      SCOPED_TRACE(testing::Message() << channels << " channels, width " << width);
      const Geometry geometry{.rows = 13, .channels = channels, .length = 1};
      using Nhwc = NhwcIndexer<kVecSize>;
      expect_tiling(geometry, Nhwc(channels, {0, 13}, /*fold=*/1, width));
      expect_tiling(geometry, Nhwc(channels, {0, 12}, /*fold=*/4, width),
                    Nhwc(channels, {12, 1}, /*fold=*/1, width));
    }
  }
}

TEST(Fold, MakesWholeVectorsOfALargeTensor) {
  for (int64_t channels = 2; channels < 300; ++channels) {
    EXPECT_EQ(choose_fold({.rows = 100, .channels = channels, .length = 1}, kVecSize), 1);
    for (const int64_t rows : {1 << 22, (1 << 22) + 1}) {
      const int fold = choose_fold({.rows = rows, .channels = channels, .length = 1}, kVecSize);
      EXPECT_EQ(fold * channels % kVecSize, 0);
      // Rows are left over only for the sake of whole vectors.
      EXPECT_TRUE(rows % fold == 0 || fold / 2 * channels % kVecSize != 0);
    }
  }
}

void expect_runnable(const Schedule& schedule, const Workload& work) {
  EXPECT_TRUE(std::has_single_bit(static_cast<unsigned>(schedule.threads)));
  EXPECT_GE(schedule.threads, std::max(kWarpSize, work.slice_channels));
  EXPECT_LE(schedule.threads, kMaxThreads);
  EXPECT_LE(schedule.threads * schedule.num_stages * work.inputs * kVectorBytes, work.buffer_bytes);
  // A copy must never land on a stage that has not been read yet.
  EXPECT_GE(
      schedule.num_stages,
      std::min<int64_t>(work.pipeline_depth, ceil_div(work.num_vectors, schedule.step_vectors())));
  EXPECT_GE(schedule.num_groups, 1);
  EXPECT_LE(schedule.num_groups, work.num_slices);
  EXPECT_LE(schedule.num_groups * schedule.num_splits, INT32_MAX);
}

void expect_runnable_on(const GpuLimits& gpu, int64_t num_slices, int64_t num_vectors) {
  constexpr int kStaticBytes = 14 * 1024;
  for (const auto& [inputs, pipeline_depth] : {std::pair{1, 8}, {2, 8}, {2, 4}, {3, 4}, {4, 4}}) {
    for (const int slice_channels : {1, 64}) {
      SCOPED_TRACE(testing::Message() << num_slices << " slices of " << num_vectors << " vectors");
      const Workload work{num_slices, num_vectors,    slice_channels,
                          inputs,     pipeline_depth, gpu.shared_bytes_per_block - kStaticBytes};
      const Schedule fused = schedule_fused(work, gpu);
      expect_runnable(fused, work);
      expect_runnable(schedule_sums_of(fused, work), work);
      EXPECT_TRUE(fused.num_splits == 1 ||
                  fused.num_groups * fused.num_splits <= gpu.multiprocessors);
      expect_runnable(schedule_unfused(work, gpu), work);
    }
  }
}

TEST(Schedule, FitsEveryGpu) {
  for (const GpuLimits gpu : {GpuLimits{132, 227 * 1024},
                              {108, 163 * 1024},
                              {82, 99 * 1024},
                              {40, 64 * 1024},
                              {2, 48 * 1024}}) {
    for (const int64_t num_slices : {1L, 3L, 64L, 133L, 2048L, 1L << 32}) {
      for (const int64_t num_vectors : {0L, 1L, 416L, 4705L, 100352L, 1L << 31}) {
        expect_runnable_on(gpu, num_slices, num_vectors);
      }
    }
  }
}

void expect_runnable(const Strip& strip, const Geometry& geometry, int vec_size) {
  EXPECT_EQ(strip.columns * vec_size, strip.channels * geometry.length);
  EXPECT_EQ(geometry.channels % strip.channels, 0);
  EXPECT_GE(strip.thread_rows, 1);
  EXPECT_GE(strip.threads, std::max(strip.thread_rows * strip.columns, strip.channels * kWarpSize));
  EXPECT_LE(strip.threads, kMaxThreads);
}

TEST(Strip, HasWholeVectorsAndEnoughThreads) {
  constexpr GpuLimits kGpu{132, 227 * 1024};
  int chosen = 0;
  for (const int vec_size : {2, 4, 8}) {
    for (int64_t length = 1; length < 300; ++length) {
      for (const int64_t rows : {0, 1, 32, 500}) {
        const Geometry geometry{.rows = rows, .channels = 2048, .length = length};
        const auto strip = choose_strip(geometry, vec_size, 2, kGpu.shared_bytes_per_block, kGpu);
        if (strip) expect_runnable(*strip, geometry, vec_size);
        chosen += strip ? 1 : 0;
      }
    }
  }
  EXPECT_GT(chosen, 100);
}

}  // namespace
}  // namespace encoding_ops::kernels::syncbn
