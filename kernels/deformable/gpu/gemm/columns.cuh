// The matrix of columns, which exists only a tile at a time: where its elements come from.
#pragma once

#include <bit>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/deformable/gpu/gemm/tiles.cuh"
#include "kernels/deformable/implicit_gemm.h"

namespace encoding_ops::kernels::deformable {

template <int kPowerOfTwo>
inline constexpr int kLog2 = std::countr_zero(unsigned{kPowerOfTwo});
inline constexpr int kLog2RowMultiple = kLog2<kRowMultiple>;

// A row of the matrix. Rows are numbered across the batch, and within an image in strips.
struct OutputPixel {
  bool exists;
  int image;
  Point at;
};

struct Column {
  bool exists;
  int head;
  int point;
  int channel;  // within the head
};

template <typename T>
struct GemmJob : ImplicitGemm<T> {
  int pixels;   // of the whole output
  int outputs;  // of one group
  int columns;  // of one group
  IntDivisor per_image;
  IntDivisor groups;
  IntDivisor group_channels;
  IntDivisor head_channels;
  // Of a *segment*: adjacent columns that have the same sample, wherever they lie.
  int log2_segment;

  explicit GemmJob(const ImplicitGemm<T>& gemm)
      : ImplicitGemm<T>(gemm),
        pixels(static_cast<int>(gemm.samples.sizes.images * gemm.samples.sizes.queries)),
        outputs(static_cast<int>(gemm.weight.sizes[1])),
        columns(static_cast<int>(gemm.weight.sizes[2] * gemm.weight.sizes[3])),
        per_image(gemm.samples.sizes.queries),
        groups(gemm.weight.sizes[0]),
        group_channels(gemm.weight.sizes[3]),
        head_channels(gemm.map.sizes[3]),
        log2_segment(std::countr_zero<uint64_t>(gemm.weight.sizes[3] | gemm.map.sizes[3] | 1024)) {}

  [[nodiscard]] __device__ __forceinline__ OutputPixel pixel(unsigned row) const {
    const auto [image, place] = per_image.divide(row);
    return {row < pixels, image, this->samples.order.pixel_at(place)};
  }

  [[nodiscard]] __device__ __forceinline__ Column column(int group, int index) const {
    const auto [point, within] = group_channels.divide(index);
    const auto [head, channel] = head_channels.divide(group * group_channels.divisor() + within);
    return {index < columns, head, point, channel};
  }

  // Its place in a dense map of the output, or -1.
  [[nodiscard]] __device__ __forceinline__ int number(const OutputPixel& pixel) const {
    if (!pixel.exists) return -1;
    return pixel.image * per_image.divisor() + pixel.at.y * this->samples.frame.x + pixel.at.x;
  }

  [[nodiscard]] __device__ __forceinline__ int64_t weight_offset(int group, int output) const {
    return int64_t{group * outputs + output} * columns;
  }

  // The group's weights from this column on, with a row for each output.
  [[nodiscard]] __device__ __forceinline__ Plane<const T> weights_from(int group,
                                                                       int column) const {
    return {this->weight.data + weight_offset(group, 0) + column,
            static_cast<uint32_t>(columns * sizeof(T))};
  }
  [[nodiscard]] __device__ __forceinline__ int weight_row(int output) const {
    return output < outputs ? output : -1;
  }
};

// A thread's part of a tile: `kChannels` adjacent columns of one row. The lanes of a *sub-warp*
// have one segment, so their corners are coalesced, and adjacent sub-warps have adjacent pixels.
struct TileItem {
  int row;
  int column;

  template <int kRows, int kChannels>
  __device__ __forceinline__ static TileItem of(int log2_lanes, int pass) {
    const unsigned index = pass * kGemmThreads + threadIdx.x;
    const unsigned subwarp = index >> log2_lanes;
    const unsigned pack = (subwarp / kRows << log2_lanes) + (index & ((1 << log2_lanes) - 1));
    return {static_cast<int>(subwarp % kRows), static_cast<int>(pack * kChannels)};
  }
};

// A sample whose offset and mask are still being loaded. They stay as raw bits, because widening
// one would stall the thread before it has asked for the next.
class PendingSample {
 public:
  PendingSample() = default;
  __device__ __forceinline__ PendingSample(const ConvolutionSamples<float>& samples,
                                           const OutputPixel& pixel, const Column& column) {
    if (!pixel.exists || !column.exists) return;
    base_ = samples.base(pixel.at, column.point);
    const int channel = column.head * samples.sizes.points + column.point;
    with_element(samples.offset, pixel.image, 2 * channel, pixel.at, [&](const auto* from) {
      down_ = load_bits(from);
      right_ = load_bits(from + samples.offset.stride(1));
    });
    with_element(samples.mask, pixel.image, channel, pixel.at,
                 [&](const auto* from) { scale_ = load_bits(from); });
  }

  [[nodiscard]] __device__ __forceinline__ Sample<float> wait(
      const ConvolutionSamples<float>& samples) const {
    return samples.moved(base_, widened(samples.offset, down_), widened(samples.offset, right_),
                         widened(samples.mask, scale_));
  }

 private:
  template <typename Stored>
  __device__ __forceinline__ static uint32_t load_bits(const Stored* from) {
    if constexpr (sizeof(Stored) == 2) {
      return __ldg(&from->bits);
    } else {
      return __float_as_uint(__ldg(from));
    }
  }

  // An absent map gives 1.
  __device__ __forceinline__ static float widened(const AnyMap<const float>& map, uint32_t bits) {
    float value = 1;
    with_element(map, 0, 0, {}, [&]<typename Stored>(const Stored* /*type*/) {
      if constexpr (sizeof(Stored) == 2) {
        value = widen_from_pair<Stored>(bits, 0);
      } else {
        value = __uint_as_float(bits);
      }
    });
    return value;
  }

  Point base_ = Sample<float>().cell;
  uint32_t down_ = 0;
  uint32_t right_ = 0;
  uint32_t scale_ = 0;
};

// The located samples of some rows and segments, in shared memory, segment by segment. Locating a
// sample takes more instructions than blending a vector of it, so each is done once for the block.
template <int kSize>
struct SampleTable {
  // In units of kRowMultiple elements of the map, and at the segment's first channel.
  PerCorner<int> corners[kSize];
  PerCorner<float> weights[kSize];

  template <typename T>
  __device__ __forceinline__ void set(int entry, const GemmJob<T>& job, const OutputPixel& pixel,
                                      const Column& column, const Sample<float>& sample) {
    const auto stride = [&](int dim) {
      return static_cast<unsigned>(job.map.strides[dim] >> kLog2RowMultiple);
    };
    const unsigned first =
        pixel.image * stride(0) + column.head * stride(2) + as_index(column.channel) / kRowMultiple;
    const Level level = job.samples.level(0);
    PerCorner<int> places;
#pragma unroll
    for (int i = 0; i < kCorners; ++i) {
      places.at[i] =
          sample.has(i, level) ? static_cast<int>(first + sample.number(i, level) * stride(1)) : -1;
    }
    corners[entry] = places;
    weights[entry] = weights_of(sample);
  }

  // For the corners above, `channel` past the start of their segment.
  template <typename T>
  __device__ __forceinline__ static Plane<T> plane(T* map, int channel) {
    return {map + channel, kRowMultiple * sizeof(T)};
  }
};

// Fills operand tiles whose lines are pixels, and whose vectors are columns. Its table has
// 2^log2_rows rows, and as many segments of 2^log2_segment columns as then fit.
template <typename T, typename Tile>
class ColumnSampler {
  static constexpr int kPasses = 2;
  static constexpr int kChannels = kVectorChannels<T>;
  static_assert(Tile::kLines * Tile::kVectors == kPasses * kGemmThreads);

 public:
  static constexpr int kLog2Entries = 9;
  using Table = SampleTable<kPasses * kGemmThreads>;

  __device__ __forceinline__ ColumnSampler(const GemmJob<T>& job, Table& table, int log2_rows,
                                           int log2_segment)
      : job_(job), table_(table), log2_rows_(log2_rows), log2_segment_(log2_segment) {}

  // Refills the table. Calls visit(entry, pixel) for this thread's entries. A barrier must follow.
  template <typename Visit>
  __device__ __forceinline__ void locate(int group, unsigned first_row, int first_column,
                                         const Visit& visit) const {
    OutputPixel pixels[kPasses];
    Column columns[kPasses];
    PendingSample pending[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int entry = pass * kGemmThreads + threadIdx.x;
      pixels[pass] = job_.pixel(first_row + (entry & ((1 << log2_rows_) - 1)));
      columns[pass] = job_.column(group, first_column + (entry >> log2_rows_ << log2_segment_));
      pending[pass] = PendingSample(job_.samples, pixels[pass], columns[pass]);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int entry = pass * kGemmThreads + threadIdx.x;
      table_.set(entry, job_, pixels[pass], columns[pass], pending[pass].wait(job_.samples));
      visit(entry, pixels[pass]);
    }
  }

  // The tile starts at this row and column of the table.
  __device__ __forceinline__ void fill(const Tile& tile, int row, int column) const {
    const int log2_lanes = min(log2_segment_ - kLog2<kChannels>, kLog2<Tile::kVectors>);
    Corners<T> corners[kPasses];
    TileItem items[kPasses];
    int entries[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      items[pass] = TileItem::of<Tile::kLines, kChannels>(log2_lanes, pass);
      const int own = column + items[pass].column;
      entries[pass] = (own >> log2_segment_ << log2_rows_) + row + items[pass].row;
      corners[pass].load(Table::plane(job_.map.data, own & ((1 << log2_segment_) - 1)),
                         table_.corners[entries[pass]]);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      typename Corners<T>::Values sum{};
      corners[pass].add_to(sum, PerCorner<float>(table_.weights[entries[pass]]));
      store_shared(tile.address(items[pass].row, as_index(items[pass].column) / kChannels),
                   Corners<T>::narrowed(sum));
    }
  }

 private:
  const GemmJob<T>& job_;
  Table& table_;
  int log2_rows_;
  int log2_segment_;
};

template <int kColumns>
inline constexpr int kGemmBlocksPerSm = resident_blocks(kGemmThreads, kColumns > 64 ? 2 : 3);

}  // namespace encoding_ops::kernels::deformable
