// How each pooler computes one vector of channels of one bin. forward.cuh defines the interface.
#pragma once

#include "kernels/detection/gpu/argmax_vector.cuh"
#include "kernels/detection/gpu/input_map.cuh"
#include "kernels/detection/gpu/sample_table.cuh"

namespace encoding_ops::kernels::detection {

template <typename T>
struct RoiAlignFunctor {
  using Real = Compute<T>;
  static constexpr bool kHasArgmax = false;

  RoiAlign<Real> pooler;
  InputMap<T> maps[kMaxLevels];

  [[nodiscard]] bool reads_strided() const { return !maps[0].vectorized; }

  template <typename Use>
  __device__ __forceinline__ void for_roi(int roi, const Use& use) const {
    const auto& table = SampleTable<Real>::build(pooler, roi);
    const auto& geometry = table.geometry();
    with_loader(maps[geometry.level], geometry.image, [&](const auto& image_loader) {
      table.with_axes([&](const auto& rows, const auto& columns) {
        use(image_loader, [&](const auto& loader, int row, int column, auto& /*argmax*/) {
          return mean_in_bin(loader, rows, columns, row, column);
        });
      });
    });
  }

  // The taps' weights already include the division by the number of samples.
  template <typename Loader, typename Axis>
  __device__ __forceinline__ static ThreadVector<T> mean_in_bin(const Loader& loader,
                                                                const Axis& rows,
                                                                const Axis& columns, int row,
                                                                int column) {
    ThreadVector<T> sum = Real{0};
    rows.for_each_sample(row, [&](const Taps<Real>& y) {
      const auto add_row_to = [&](ThreadVector<T>& total) {
        columns.for_each_sample(column,
                                [&](const Taps<Real>& x) { loader.add_bilinear(total, y, x); });
      };
      if constexpr (std::is_same_v<Axis, SampledAxis<Real>>) {
        // The roi has too many samples for the table. Sum each row on its own, because one running
        // sum of a million samples would lose their low bits.
        ThreadVector<T> row_sum = Real{0};
        add_row_to(row_sum);
        sum = sum + row_sum;
      } else {
        add_row_to(sum);
      }
    });
    return sum;
  }
};

template <typename T>
struct RoiCropFunctor {
  using Real = Compute<T>;
  static constexpr bool kHasArgmax = false;

  RoiCrop<Real> pooler;
  InputMap<T> map;

  [[nodiscard]] bool reads_strided() const { return !map.vectorized; }

  template <typename Use>
  __device__ __forceinline__ void for_roi(int roi, const Use& use) const {
    with_loader(map, pooler.image_of(roi), [&](const auto& image_loader) {
      use(image_loader, [&](const auto& loader, int row, int column, ArgmaxVector<T>& /*argmax*/) {
        ThreadVector<T> sum = Real{0};
        const CropPoint<Real> point = pooler.point(roi, row, column);
        if (point.on_map()) loader.add_bilinear(sum, point.y.taps, point.x.taps);
        return sum;
      });
    });
  }
};

template <typename T>
struct RoiPoolFunctor {
  using Real = Compute<T>;
  static constexpr bool kHasArgmax = true;

  RoiPool pooler;
  InputMap<T> map;

  [[nodiscard]] bool reads_strided() const { return !map.vectorized; }

  template <typename Use>
  __device__ __forceinline__ void for_roi(int roi, const Use& use) const {
    const auto geometry = pooler.geometry(roi);
    with_loader(map, geometry.image, [&](const auto& image_loader) {
      use(image_loader, [&](const auto& loader, int row, int column, ArgmaxVector<T>& argmax) {
        return max_in_bin(loader, geometry.y.pixels_of(row), geometry.x.pixels_of(column),
                          pooler.width, argmax);
      });
    });
  }

  // Visits the pixels in row-major order, so the first of equal maxima wins. Four loads are in
  // flight at a time.
  template <typename Loader>
  __device__ __forceinline__ static ThreadVector<T> max_in_bin(const Loader& loader, Span rows,
                                                               Span columns, int width,
                                                               ArgmaxVector<T>& argmax) {
    const int pixels = rows.size() * columns.size();
    ThreadVector<T> best = pixels > 0 ? Real{kLowestFinite<T>} : Real{0};
#pragma unroll
    for (int32_t& index : argmax.at) index = -1;

    int y = rows.begin;
    int x = columns.begin;
    for (int remaining = pixels; remaining > 0; remaining -= 4) {
      uint4 vectors[4];
      int indices[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        vectors[i] = loader.load(loader.offset(y, x));
        indices[i] = y * width + x;
        // Past the end the last pixel is loaded again, which cannot change the maximum.
        if (i + 1 < remaining && ++x == columns.end) {
          x = columns.begin;
          ++y;
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto values = ThreadVector<T>::unpack(vectors[i]);
#pragma unroll
        for (int element = 0; element < kVectorChannels<T>; ++element) {
          if (values.get(element) > best.get(element)) {
            best.set(element, values.get(element));
            argmax.at[element] = indices[i];
          }
        }
      }
    }
    return best;
  }
};

}  // namespace encoding_ops::kernels::detection
