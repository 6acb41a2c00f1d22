// The GPU's indexing and launch plans, checked on the host.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "kernels/syncbn/gpu/schedule.h"
#include "kernels/syncbn/gpu/walk.h"

namespace encoding_ops::kernels::syncbn {
namespace {

constexpr int kLanes = 8;
constexpr int kThreads = 32;

// Counts a visit to each element of a slot, which must belong to the slot's channels.
template <typename Walk>
void visit_slot(const Geometry& geometry, const Walk& walk, const typename Walk::Cursor& cursor,
                int64_t first_channel, std::vector<int>& visits) {
  const LaneSet lanes = walk.lanes(cursor);
  ASSERT_TRUE(!walk.aligned() || walk.offset(cursor) % kLanes == 0);
  ASSERT_GE(walk.offset(cursor), 0);
  ASSERT_EQ(walk.whole(cursor), std::popcount(lanes.bits) == kLanes);
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!lanes.contains(lane)) continue;
    const int64_t element = walk.offset(cursor) + lane;
    ++visits.at(element);
    ASSERT_EQ(element / geometry.length % geometry.channels,
              first_channel + lane % Walk::kChannelsPerThread);
  }
}

// Threads that walk up and then back down must visit each element exactly twice.
template <typename Walk>
void expect_tiling(const Geometry& geometry, const Walk& walk) {
  std::vector<int> visits(geometry.elements());
  for (int64_t unit = 0; unit < walk.units(); ++unit) {
    for (int thread = 0; thread < kThreads; ++thread) {
      const int64_t channel =
          (unit * walk.width() + thread % walk.width()) * Walk::kChannelsPerThread;
      auto cursor = walk.at(unit, thread);
      for (int64_t slot = thread; slot < walk.slots(); slot += kThreads) {
        ASSERT_EQ(walk.offset(cursor), walk.offset(walk.at(unit, slot)));
        visit_slot(geometry, walk, cursor, channel, visits);
        walk.advance(cursor, walk.stride(kThreads));
      }
      for (int64_t slot = thread; slot < walk.slots(); slot += kThreads) {
        walk.advance(cursor, walk.stride(-kThreads));
        visit_slot(geometry, walk, cursor, channel, visits);
      }
    }
  }
  EXPECT_EQ(std::ranges::count(visits, 2), geometry.elements());
}

TEST(Walk, PlanarSlotsTileTheTensor) {
  for (const int64_t length : {0, 2, 3, 8, 12, 49, 196, 2047, 2048, 2049, 2056, 9409}) {
    SCOPED_TRACE(length);
    const Geometry geometry{.rows = 7, .channels = 11, .length = length};
    expect_tiling(geometry, PlanarWalk<kLanes, uint32_t>(geometry));
    expect_tiling(geometry, PlanarWalk<kLanes, uint64_t>(geometry));
  }
}

TEST(Walk, InterleavedSlotsTileTheTensor) {
  for (const int64_t channels : {1, 3, 8, 18, 64, 88, 131}) {
    for (const int width : {1, 2, 4, 8}) {
      SCOPED_TRACE(testing::Message() << channels << " channels, width " << width);
      const Geometry geometry{.rows = 13, .channels = channels, .length = 1};
      expect_tiling(geometry, InterleavedWalk<kLanes>(geometry, width));
    }
  }
}

void expect_runnable(const Schedule& schedule, const Workload& work) {
  EXPECT_TRUE(std::has_single_bit(static_cast<unsigned>(schedule.threads)));
  EXPECT_GE(schedule.threads, std::max(kWarpSize, work.unit_channels));
  EXPECT_LE(schedule.threads, kMaxThreads);
  EXPECT_LE(schedule.threads * schedule.ring * work.inputs * kSlotBytes, work.ring_bytes);
  // A copy must never land on a slot that has not been read yet.
  EXPECT_GE(schedule.ring,
            std::min<int64_t>(work.lookahead, ceil_div(schedule.share, schedule.threads)));
  EXPECT_GE(schedule.share * schedule.team_size, work.slots);
  EXPECT_EQ(schedule.share % kSlotsPerCacheLine, 0);
  EXPECT_GE(schedule.teams, 1);
  EXPECT_LE(schedule.teams, work.units);
  EXPECT_LE(schedule.teams * schedule.team_size, INT32_MAX);
}

void expect_runnable_on(const GpuLimits& gpu, int64_t units, int64_t slots) {
  constexpr int kStaticBytes = 14 * 1024;
  for (const auto& [inputs, lookahead] : {std::pair{1, 8}, {2, 8}, {2, 4}, {3, 4}}) {
    for (const int unit_channels : {1, 64}) {
      SCOPED_TRACE(testing::Message() << units << " units of " << slots << " slots");
      const Workload work{units,  slots,     unit_channels,
                          inputs, lookahead, gpu.shared_bytes_per_block - kStaticBytes};
      const Schedule fused = schedule_fused(work, gpu);
      expect_runnable(fused, work);
      EXPECT_TRUE(fused.team_size == 1 || fused.teams * fused.team_size <= gpu.multiprocessors);
      expect_runnable(schedule_streaming(work, gpu), work);
    }
  }
}

TEST(Schedule, FitsEveryGpu) {
  for (const GpuLimits gpu : {GpuLimits{132, 227 * 1024},
                              {108, 163 * 1024},
                              {82, 99 * 1024},
                              {40, 64 * 1024},
                              {2, 48 * 1024}}) {
    for (const int64_t units : {1L, 3L, 64L, 133L, 2048L, 1L << 32}) {
      for (const int64_t slots : {0L, 1L, 416L, 4705L, 100352L, 1L << 31}) {
        expect_runnable_on(gpu, units, slots);
      }
    }
  }
}

void expect_runnable(const Strip& strip, const Geometry& geometry, int lanes) {
  EXPECT_EQ(strip.columns * lanes, strip.channels * geometry.length);
  EXPECT_EQ(geometry.channels % strip.channels, 0);
  EXPECT_GE(strip.bands, 1);
  EXPECT_GE(strip.threads, std::max(strip.bands * strip.columns, strip.channels * kWarpSize));
  EXPECT_LE(strip.threads, kMaxThreads);
}

TEST(Strip, HasWholeSlotsAndEnoughThreads) {
  constexpr GpuLimits kGpu{132, 227 * 1024};
  int chosen = 0;
  for (const int lanes : {2, 4, 8}) {
    for (int64_t length = 1; length < 300; ++length) {
      for (const int64_t rows : {0, 1, 32, 500}) {
        const Geometry geometry{.rows = rows, .channels = 2048, .length = length};
        const auto strip = choose_strip(geometry, lanes, 2, kGpu.shared_bytes_per_block, kGpu);
        if (strip) expect_runnable(*strip, geometry, lanes);
        chosen += strip ? 1 : 0;
      }
    }
  }
  EXPECT_GT(chosen, 100);
}

}  // namespace
}  // namespace encoding_ops::kernels::syncbn
