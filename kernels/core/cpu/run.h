// The unit of work of the kernels that sample at real positions: adjacent pixels of one row.
#pragma once

#include "kernels/core/cpu/rows.h"

namespace encoding_ops::kernels {

struct Run {
  int64_t image;
  int y;
  int x;  // of the first pixel
  int64_t size;

  // As (channel, pixel of the run).
  template <typename T>
  [[nodiscard]] Matrix<T> part_of(const View<T, 4>& map) const {
    return image_row(map, image, y).from(0, x);
  }

  // Calls use(the same), with the type that the map is stored in.
  template <typename T, typename Use>
  void with_part_of(const MixedView<T, 4>& map, const Use& use) const {
    const auto as_matrix = [&]<typename Stored>(Stored* data) {
      use(Matrix<Stored>{data, map.stride(1), map.stride(3)});
    };
    map.with_pointer(as_matrix, image, 0, y, x);
  }
};

// Calls visit(run) in the order of the pixels.
template <typename Visit>
void for_each_run(int64_t image, Span rows, int64_t width, int64_t longest, const Visit& visit) {
  for (int64_t y = rows.begin; y < rows.end; ++y) {
    for_each_piece(width, longest, [&](Span pixels) {
      visit(Run{image, static_cast<int>(y), static_cast<int>(pixels.begin), pixels.size()});
    });
  }
}

}  // namespace encoding_ops::kernels
