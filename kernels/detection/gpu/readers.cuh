// What each pooler makes of one bin. forward.cuh defines a Reader.
#pragma once

#include "kernels/detection/gpu/pieces.cuh"

namespace encoding_ops::kernels::detection {

template <typename T>
struct AlignReader {
  using Real = Compute<T>;
  static constexpr bool kHasArgmax = false;

  RoiAlign<Real> pooler;
  SourceMap<T> maps[kMaxLevels];

  __device__ __forceinline__ auto for_roi(int roi, int piece) const {
    const auto region = pooler.region(roi);
    const PiecePlane<T> plane(maps[region.level], region.image, piece);
    return [region, plane](int row, int column, PieceOfIndices<T>& /*argmax*/) {
      Lanes<T> sum = Real{0};
      region.y.for_each_sample(row, [&](const Taps<Real>& y) {
        region.x.for_each_sample(column, [&](const Taps<Real>& x) { plane.add_blend(sum, y, x); });
      });
      return sum;
    };
  }
};

template <typename T>
struct CropReader {
  using Real = Compute<T>;
  static constexpr bool kHasArgmax = false;

  RoiCrop<Real> pooler;
  SourceMap<T> map;

  __device__ __forceinline__ auto for_roi(int roi, int piece) const {
    const PiecePlane<T> plane(map, pooler.image_of(roi), piece);
    return [this, roi, plane](int row, int column, PieceOfIndices<T>& /*argmax*/) {
      Lanes<T> sum = Real{0};
      const CropPoint<Real> point = pooler.point(roi, row, column);
      if (point.on_map()) plane.add_blend(sum, point.y.taps, point.x.taps);
      return sum;
    };
  }
};

template <typename T>
struct MaxReader {
  using Real = Compute<T>;
  static constexpr bool kHasArgmax = true;

  RoiPool pooler;
  SourceMap<T> map;

  __device__ __forceinline__ auto for_roi(int roi, int piece) const {
    const auto region = pooler.region(roi);
    const PiecePlane<T> plane(map, region.image, piece);
    return [region, plane, width = pooler.width](int row, int column, PieceOfIndices<T>& argmax) {
      return maximum(plane, region.y.pixels_of(row), region.x.pixels_of(column), width, argmax);
    };
  }

  __device__ __forceinline__ static Lanes<T> maximum(const PiecePlane<T>& plane, Span rows,
                                                     Span columns, int width,
                                                     PieceOfIndices<T>& argmax) {
    const int pixels = rows.size() * columns.size();
    Lanes<T> best = pixels > 0 ? Real{kLowestFinite<T>} : Real{0};
#pragma unroll
    for (int32_t& index : argmax.at) index = -1;

    int y = rows.begin;
    int x = columns.begin;
    for (int left = pixels; left > 0; left -= 4) {
      int64_t offsets[4];
      int indices[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        offsets[i] = plane.offset(y, x);
        indices[i] = y * width + x;
        // The last pixel repeats, which changes no maximum.
        if (i + 1 < left && ++x == columns.end) {
          x = columns.begin;
          ++y;
        }
      }
      uint4 pieces[4];
      plane.read(offsets, pieces);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto values = Lanes<T>::unpack(pieces[i]);
#pragma unroll
        for (int lane = 0; lane < kPieceChannels<T>; ++lane) {
          if (values.get(lane) > best.get(lane)) {
            best.set(lane, values.get(lane));
            argmax.at[lane] = indices[i];
          }
        }
      }
    }
    return best;
  }
};

}  // namespace encoding_ops::kernels::detection
