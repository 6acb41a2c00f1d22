// The GEMM that gives each query of a tile the dot products with the keys in its window.
#pragma once

#include "kernels/core/gpu/mma.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/correlation/gpu/local/tile.cuh"
#include "kernels/correlation/gpu/nhwc_image.cuh"

namespace encoding_ops::kernels::correlation {

template <typename T>
struct DotsJob {
  DotsPlan<T> plan;
  LocalInputs<T> inputs;  // the second map is compact NHWC
  bool first_is_nhwc;
};

// dots (32 queries x keys) = queries (32 x channels) * transpose(keys), where the keys are a
// bounding box of the windows.
//
// All warps read the same queries from shared memory as the A operand, and divide the box's
// fragments among them. A warp's main loop goes over the steps, and loads each key's next vector as
// soon as the current one is used. The epilogue adds the products that fall within a query's window
// to the dots in shared memory, and drops the others.
template <typename T>
class WindowDots {
  using Real = Compute<T>;
  static constexpr int kOperandsPerStep = DotsPlan<T>::kBytesPerStep / sizeof(uint4);
  static constexpr bool kUses3xTf32 = kUsesTensorCores<T> && sizeof(T) == 4;
  static constexpr int kPitch = DotsPlan<T>::kDotsPitch;
  static constexpr int kMaxFragments = sizeof(T) == 2 ? 6 : 5;  // for each warp, as registers allow

 public:
  __device__ WindowDots(const DotsJob<T>& job, const Tile& tile, uint4* shared)
      : job_(job),
        tile_(tile),
        queries_(shared),
        dots_(reinterpret_cast<Real*>(shared + job.plan.steps * kOperandsPerStep)) {}

  // A dot product of this lane's query, relative to the first of the entries last computed.
  [[nodiscard]] __device__ Real at(int row, int column) const {
    return dots_[(row * job_.plan.chunk_side + column) * kPitch + lane_index()];
  }

  // Computes the dot products for some entries of the windows. `query` is this lane's. It starts
  // and ends with a barrier.
  __device__ __forceinline__ void compute(const Query<T>& query, const Box& entries) const {
    const int chunk_side = job_.plan.chunk_side;
    __syncthreads();
    for (int i = threadIdx.x; i < chunk_side * chunk_side * kPitch; i += kThreads) dots_[i] = 0;
    const Point origin = query.origin() + entries.corner();
    const Box window = query.window_in_frame(job_.inputs, entries);
    const int chunk_channels = job_.plan.steps * kStepChannels<T>;
    for (int first = 0; first < channels(); first += chunk_channels) {
      const ChannelChunk chunk{first, min(first + chunk_channels, channels())};
      load_queries(chunk);
      __syncthreads();
      cover_windows(window, chunk_side, kWarps * kMaxFragments * kFragmentPixels,
                    [&](const Box& box, bool in_cluster) {
                      add_box(box, in_cluster ? box.corner() - origin : Point{1 << 30, 0}, chunk);
                    });
      __syncthreads();
    }
    if (channels() == 0) __syncthreads();
  }

 private:
  struct ChannelChunk {
    int first;
    int end;
  };
  // Of one fragment. [row][i] belongs to the query in that row of the lane's column, and to the
  // lane's i-th key.
  using Accumulators = Real[kTileHeight][2];

  [[nodiscard]] __device__ int channels() const {
    return static_cast<int>(job_.inputs.first.sizes[1]);
  }
  // The vectors of two rows of the tile are interleaved word by word, which gives two A operands in
  // the order that an MMA takes. That permutes the channels, which is harmless since the keys'
  // vectors are used in the same order.
  [[nodiscard]] __device__ uint4& operand(int step, int number, int lane) const {
    return queries_[step * kOperandsPerStep + number * kWarpSize + lane];
  }
  __device__ void set_operand(int step, int number, uint4 words) const {
    operand(step, number, lane_index()) = words;
    if constexpr (kUses3xTf32) {
      operand(step, kTileHeight + number, lane_index()) = Operand<T, uint4>(words).rest;
    }
  }
  [[nodiscard]] __device__ Operand<T, uint4> load_operand(int step, int number) const {
    Operand<T, uint4> parts = operand(step, number, lane_index());
    if constexpr (kUses3xTf32) parts.rest = operand(step, kTileHeight + number, lane_index());
    return parts;
  }

  // Warps take the steps round-robin. A lane loads one of a step's four vectors, for each query in
  // its column of the tile.
  __device__ __forceinline__ void load_queries(ChannelChunk chunk) const {
    const FeatureMap<T>& map = job_.inputs.first;
    const Point frame = frame_of(map);
    const auto image = Image<T>::of(map, tile_.image);
    for (int step = warp_index(); chunk.first + step * kStepChannels<T> < chunk.end;
         step += kWarps) {
      const int channel =
          chunk.first + (step * kStepVectors + lane_index() % 4) * kVectorChannels<T>;
      const auto load = [&](const auto& read) {
        uint4 vectors[kTileHeight][1] = {};
#pragma unroll
        for (int row = 0; row < kTileHeight; ++row) {
          const Point at = tile_.pixel(Tile::in_lane_column(row));
          const int pixel = min(at.y, frame.y - 1) * frame.x + min(at.x, frame.x - 1);
          if (channel < chunk.end) read(vectors[row], pixel);
        }
#pragma unroll
        for (int row = 0; row < kTileHeight; row += 2) {
          const uint4 upper = vectors[row][0];
          const uint4 lower = vectors[row + 1][0];
          set_operand(step, row, make_uint4(upper.x, lower.x, upper.y, lower.y));
          set_operand(step, row + 1, make_uint4(upper.z, lower.z, upper.w, lower.w));
        }
      };
      if (job_.first_is_nhwc) {
        load([&](auto& to, int pixel) {
          to[0] = NhwcImage<T>(map, tile_.image).read(pixel, channel);
        });
      } else {
        load([&](auto& to, int pixel) { image.read(to, pixel, channel, chunk.end); });
      }
    }
  }

  // Multiplies the queries with the keys in `box`. `first_entry` is the box's corner relative to
  // the window of this lane's query, or far away if the box is not meant for that query.
  __device__ __forceinline__ void add_box(const Box& box, Point first_entry,
                                          ChannelChunk chunk) const {
    const int length = box.area();
    const int all_fragments = (length + kFragmentPixels - 1) / kFragmentPixels;
    const int first_fragment = all_fragments * warp_index() / kWarps;
    const int fragments = all_fragments * (warp_index() + 1) / kWarps - first_fragment;
    if (fragments == 0) return;

    const RowMajor order(box.width());
    const auto pixel_at = [&](int fragment, int within) {
      const int position = min((first_fragment + fragment) * kFragmentPixels + within, length - 1);
      const Point at = box.corner() + order.point(position);
      return at.y * frame_of(job_.inputs.second).x + at.x;
    };
    const auto make_epilogue = [&] {
      Point first_entries[kTileHeight];
#pragma unroll
      for (int row = 0; row < kTileHeight; ++row) {
        first_entries[row] = {__shfl_sync(kAllLanes, first_entry.y, Tile::in_lane_column(row)),
                              __shfl_sync(kAllLanes, first_entry.x, Tile::in_lane_column(row))};
      }
      return [=, this](int fragment, const Accumulators& dots) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int position =
              (first_fragment + fragment) * kFragmentPixels + lane_index() % 4 * 2 + i;
          const unsigned limit = position < length ? job_.plan.chunk_side : 0;
#pragma unroll
          for (int row = 0; row < kTileHeight; ++row) {
            const Point at = first_entries[row] + order.point(position);
            Real& sum = dots_[(unsigned(at.y) * job_.plan.chunk_side + at.x) * kPitch +
                              Tile::in_lane_column(row)];
            if (unsigned(at.y) < limit && unsigned(at.x) < limit) sum += dots[row][i];
          }
        }
      };
    };

    if constexpr (kUsesTensorCores<T>) {
      Accumulators dots[kMaxFragments] = {};
      // 3xTF32 and the zeros that pad the channels both turn an Inf into NaN. So if any product is
      // not finite, the warp falls through and computes them term by term.
      if (__all_sync(kAllLanes, isfinite(multiply_with_mma(dots, fragments, pixel_at, chunk)))) {
        const auto epilogue = make_epilogue();
#pragma unroll
        for (int fragment = 0; fragment < kMaxFragments; ++fragment) {
          if (fragment < fragments) epilogue(fragment, dots[fragment]);
        }
        return;
      }
    }
    const auto epilogue = make_epilogue();
#pragma unroll 1
    for (int fragment = 0; fragment < fragments; ++fragment) {
      Accumulators dots = {};
      const int within = lane_index() % 4 * 2;
      multiply_term_by_term(dots, pixel_at(fragment, within), pixel_at(fragment, within + 1),
                            chunk);
      epilogue(fragment, dots);
    }
  }

  // The main loop. Returns the sum of the lane's accumulators, which is finite only if they all
  // are.
  template <typename PixelAt>
  __device__ __forceinline__ Real multiply_with_mma(Accumulators (&dots)[kMaxFragments],
                                                    int fragments, const PixelAt& pixel_at,
                                                    ChannelChunk chunk) const {
    const NhwcImage<T> second(job_.inputs.second, tile_.image);
    int pixels[kMaxFragments];
#pragma unroll
    for (int fragment = 0; fragment < kMaxFragments; ++fragment) {
      pixels[fragment] = pixel_at(fragment, lane_index() / 4);
    }
    // Past the last vector the queries are zero, so the keys repeat that vector and need no
    // predicate.
    const int last_vector = (chunk.end - 1) / kVectorChannels<T> * kVectorChannels<T>;
    const auto channel_in = [&](int step) {
      const int vector = step * kStepVectors + lane_index() % 4;
      return min(chunk.first + vector * kVectorChannels<T>, last_vector);
    };
    uint4 keys[kMaxFragments];
#pragma unroll
    for (int fragment = 0; fragment < kMaxFragments; ++fragment) {
      if (fragment < fragments) keys[fragment] = second.read(pixels[fragment], channel_in(0));
    }
#pragma unroll 1
    for (int step = 0; chunk.first + step * kStepChannels<T> < chunk.end; ++step) {
      const int next_channel = channel_in(step + 1);
      Operand<T, uint4> queries[kTileHeight / 2][2];
#pragma unroll
      for (int i = 0; i < kTileHeight; ++i) queries[i / 2][i % 2] = load_operand(step, i);
#pragma unroll
      for (int fragment = 0; fragment < kMaxFragments; ++fragment) {
        if (fragment >= fragments) break;
        const Operand<T, uint2> halves[] = {{{keys[fragment].x, keys[fragment].y}},
                                            {{keys[fragment].z, keys[fragment].w}}};
#pragma unroll
        for (int row = 0; row < kTileHeight; row += 2) {
          mma_accumulate(&dots[fragment][row][0], queries[row / 2], halves);
        }
        keys[fragment] = second.read(pixels[fragment], next_channel);
      }
    }
    Real checksum = 0;
#pragma unroll
    for (int i = 0; i < kMaxFragments * 8; ++i) checksum += dots[i / 8][i / 2 % 4][i % 2];
    return checksum;
  }

  __device__ __forceinline__ void multiply_term_by_term(Accumulators& dots, int first_pixel,
                                                        int second_pixel,
                                                        ChannelChunk chunk) const {
    const NhwcImage<T> second(job_.inputs.second, tile_.image);
#pragma unroll 2
    for (int vector = 0; chunk.first + vector * kVectorChannels<T> < chunk.end; ++vector) {
      const int channel = chunk.first + vector * kVectorChannels<T>;
      const ThreadVector<T> keys[] = {ThreadVector<T>::unpack(second.read(first_pixel, channel)),
                                      ThreadVector<T>::unpack(second.read(second_pixel, channel))};
#pragma unroll
      for (int row = 0; row < kTileHeight; row += 2) {
        const int lane = lane_index() / 4 * 4 + vector % kStepVectors;
        const uint4 a = operand(vector / kStepVectors, row, lane);
        const uint4 b = operand(vector / kStepVectors, row + 1, lane);
        const ThreadVector<T> queries[] = {ThreadVector<T>::unpack({a.x, a.z, b.x, b.z}),
                                           ThreadVector<T>::unpack({a.y, a.w, b.y, b.w})};
#pragma unroll
        for (int j = 0; j < 4; ++j)
          dots[row + j / 2][j % 2] += (queries[j / 2] * keys[j % 2]).sum();
      }
    }
  }

  const DotsJob<T>& job_;
  const Tile& tile_;
  uint4* queries_;
  Real* dots_;
};

}  // namespace encoding_ops::kernels::correlation
