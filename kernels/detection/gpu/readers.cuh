// What each pooler makes of one bin. forward.cuh defines a Reader.
#pragma once

#include "kernels/detection/gpu/indices.cuh"
#include "kernels/detection/gpu/sample_table.cuh"
#include "kernels/detection/gpu/source_map.cuh"

namespace encoding_ops::kernels::detection {

template <typename T>
struct AlignReader {
  using Real = Compute<T>;
  static constexpr bool kHasArgmax = false;

  RoiAlign<Real> pooler;
  SourceMap<T> maps[kMaxLevels];

  [[nodiscard]] bool reads_strided() const { return !maps[0].packed; }

  template <typename Use>
  __device__ __forceinline__ void for_roi(int roi, const Use& use) const {
    const auto& table = SampleTable<Real>::of(pooler, roi);
    with_plane(maps[table.region().level], table.region().image, [&](const auto& first) {
      table.with_axes([&](const auto& rows, const auto& columns) {
        use(first, [&](const auto& plane, int row, int column, PieceOfIndices<T>& /*argmax*/) {
          ThreadVector<T> sum = Real{0};
          rows.for_each_sample(row, [&](const Taps<Real>& y) {
            const auto add_line_to = [&](ThreadVector<T>& total) {
              columns.for_each_sample(column,
                                      [&](const Taps<Real>& x) { plane.add_blend(total, y, x); });
            };
            if constexpr (std::is_same_v<decltype(rows), const SampledAxis<Real>&>) {
              // One running sum of a million samples would lose their low bits.
              ThreadVector<T> line = Real{0};
              add_line_to(line);
              sum = sum + line;
            } else {
              add_line_to(sum);
            }
          });
          return sum;
        });
      });
    });
  }
};

template <typename T>
struct CropReader {
  using Real = Compute<T>;
  static constexpr bool kHasArgmax = false;

  RoiCrop<Real> pooler;
  SourceMap<T> map;

  [[nodiscard]] bool reads_strided() const { return !map.packed; }

  template <typename Use>
  __device__ __forceinline__ void for_roi(int roi, const Use& use) const {
    with_plane(map, pooler.image_of(roi), [&](const auto& first) {
      use(first, [&](const auto& plane, int row, int column, PieceOfIndices<T>& /*argmax*/) {
        ThreadVector<T> sum = Real{0};
        const CropPoint<Real> point = pooler.point(roi, row, column);
        if (point.on_map()) plane.add_blend(sum, point.y.taps, point.x.taps);
        return sum;
      });
    });
  }
};

template <typename T>
struct MaxReader {
  using Real = Compute<T>;
  static constexpr bool kHasArgmax = true;

  RoiPool pooler;
  SourceMap<T> map;

  [[nodiscard]] bool reads_strided() const { return !map.packed; }

  template <typename Use>
  __device__ __forceinline__ void for_roi(int roi, const Use& use) const {
    const auto region = pooler.region(roi);
    with_plane(map, region.image, [&](const auto& first) {
      use(first, [&](const auto& plane, int row, int column, PieceOfIndices<T>& argmax) {
        return maximum(plane, region.y.pixels_of(row), region.x.pixels_of(column), pooler.width,
                       argmax);
      });
    });
  }

  template <typename Plane>
  __device__ __forceinline__ static ThreadVector<T> maximum(const Plane& plane, Span rows,
                                                            Span columns, int width,
                                                            PieceOfIndices<T>& argmax) {
    const int pixels = rows.size() * columns.size();
    ThreadVector<T> best = pixels > 0 ? Real{kLowestFinite<T>} : Real{0};
#pragma unroll
    for (int32_t& index : argmax.at) index = -1;

    int y = rows.begin;
    int x = columns.begin;
    for (int left = pixels; left > 0; left -= 4) {
      uint4 pieces[4];
      int indices[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pieces[i] = plane.read(plane.offset(y, x));
        indices[i] = y * width + x;
        // The last pixel repeats, which changes no maximum.
        if (i + 1 < left && ++x == columns.end) {
          x = columns.begin;
          ++y;
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto values = ThreadVector<T>::unpack(pieces[i]);
#pragma unroll
        for (int lane = 0; lane < kVectorChannels<T>; ++lane) {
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
