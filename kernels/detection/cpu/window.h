// A *window* is a dense copy of a rectangle of a tensor, for one block of channels, in the compute
// type and laid out as [row][column][channel]. The CPU poolers do all their arithmetic on windows,
// with SIMD lanes across the channels.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/core/cpu/instruction_set.h"
#include "kernels/detection/pooling.h"

namespace encoding_ops::kernels::detection::cpu {

// The channels in a block: two cache lines of each pixel, to amortise the cost of the geometry.
template <typename Real>
inline constexpr int kWideBlock = 128 / sizeof(Real);

// With few channels a wide block would be mostly padding, so each channel is a block of its own.
template <typename Real>
int block_size(int64_t channels) {
  return channels < kWideBlock<Real> / 4 ? 1 : kWideBlock<Real>;
}

template <typename T>
struct Matrix {
  T* data;
  int64_t row_stride;
  int64_t column_stride;

  [[nodiscard]] T* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
  [[nodiscard]] Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// Transposes kLanes x kLanes values in registers. `from` has dense rows, and `to` dense columns.
template <typename Vec, typename From, typename To>
void transpose_tile(Matrix<From> from, Matrix<To> to, int64_t row, int64_t column) {
  Vec tile[Vec::kLanes];
#pragma GCC unroll 8
  for (int i = 0; i < Vec::kLanes; ++i) tile[i] = Vec::load(from.at(row + i, column));
  Vec::transpose(tile);
#pragma GCC unroll 8
  for (int i = 0; i < Vec::kLanes; ++i) tile[i].store(to.at(row, column + i));
}

// Vectorized if `from` has dense rows, and `to` dense rows or columns. The rest is scalar.
template <typename Vec, typename From, typename To>
void copy_by_rows(Matrix<From> from, Matrix<To> to, int64_t rows, int64_t columns) {
  constexpr int kLanes = Vec::kLanes;
  int64_t whole_rows = 0;
  const int64_t whole_columns = columns / kLanes * kLanes;
  if (from.column_stride == 1 && to.column_stride == 1) {
    for (; whole_rows < rows; ++whole_rows) {
      for (int64_t column = 0; column < whole_columns; column += kLanes) {
        Vec::load(from.at(whole_rows, column)).store(to.at(whole_rows, column));
      }
    }
  } else if (from.column_stride == 1 && to.row_stride == 1) {
    for (; whole_rows + kLanes <= rows; whole_rows += kLanes) {
      for (int64_t column = 0; column < whole_columns; column += kLanes) {
        transpose_tile<Vec>(from, to, whole_rows, column);
      }
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      Simd<typename Vec::Scalar, 1>::load(from.at(row, column)).store(to.at(row, column));
    }
  }
}

// Copies and converts a matrix. One of From and To is Value.
template <typename Value, typename From, typename To>
void copy(const CpuContext& context, Matrix<const From> from, Matrix<To> to, int64_t rows,
          int64_t columns) {
  if (from.column_stride != 1 || columns == 1) {
    from = from.transposed();
    to = to.transposed();
    std::swap(rows, columns);
  }
  for_best_instruction_set<Value>(context, [&]<typename Vec>(std::type_identity<Vec>) {
    copy_by_rows<Vec>(from, to, rows, columns);
  });
}

// A rectangle of one image or roi, for the channels from `channel` on.
struct Extent {
  int batch_index = 0;  // the image of a map, or the roi of some bins
  int64_t channel = 0;
  Span rows;
  Span columns;
};

template <typename Value>
class Window {
 public:
  Window(const CpuContext& context, int block) : context_(&context), block_(block) {}

  [[nodiscard]] const CpuContext& context() const { return *context_; }
  [[nodiscard]] int block() const { return block_; }
  [[nodiscard]] const Extent& extent() const { return extent_; }

  [[nodiscard]] int64_t row_offset(int y) const { return (y - extent_.rows.begin) * row_pitch_; }
  [[nodiscard]] int64_t column_offset(int x) const {
    return int64_t{x - extent_.columns.begin} * block_;
  }
  [[nodiscard]] Value* data() { return data_; }
  [[nodiscard]] const Value* data() const { return data_; }
  [[nodiscard]] Value* at(int y, int x) { return data_ + row_offset(y) + column_offset(x); }
  [[nodiscard]] const Value* at(int y, int x) const {
    return data_ + row_offset(y) + column_offset(x);
  }

  // Sets the extent and aligns the data to a cache line. The values are not initialised.
  void move_to(const Extent& extent) {
    constexpr unsigned kCacheLine = 64;
    extent_ = extent;
    row_pitch_ = int64_t{extent.columns.size()} * block_;
    memory_.resize(std::max(memory_.size(), size() + kCacheLine / sizeof(Value)));
    const size_t skipped = (kCacheLine - misalignment(memory_.data(), kCacheLine)) / sizeof(Value);
    data_ = memory_.data() + skipped;
  }

  void clear() { std::fill_n(data_, size(), Value{0}); }

  // Channels that the tensor does not have become zeros.
  template <typename T>
  void read(const View<const T, 4>& tensor, const Extent& extent) {
    move_to(extent);
    if (channels_in(tensor) < block_) clear();
    for_each_run(tensor, [&](Matrix<const T> in_tensor, Value* in_window, int64_t pixels) {
      copy<Value, T, Value>(*context_, in_tensor, {in_window, block_, 1}, pixels,
                            channels_in(tensor));
    });
  }

  template <typename T>
  void write(const View<T, 4>& tensor) const {
    for_each_run(tensor, [&](Matrix<T> in_tensor, const Value* in_window, int64_t pixels) {
      copy<Value, Value, T>(*context_, {in_window, block_, 1}, in_tensor, pixels,
                            channels_in(tensor));
    });
  }

 private:
  [[nodiscard]] size_t size() const { return extent_.rows.size() * row_pitch_; }

  template <typename T>
  [[nodiscard]] int64_t channels_in(const View<T, 4>& tensor) const {
    return std::min<int64_t>(block_, tensor.sizes[1] - extent_.channel);
  }

  // Calls use(the tensor's pixels x channels matrix, the window's data, number of pixels) for each
  // run of evenly spaced pixels: the whole rectangle if possible, and otherwise each row.
  template <typename T, typename Use>
  void for_each_run(const View<T, 4>& tensor, const Use& use) const {
    const auto& [batch_index, channel, rows, columns] = extent_;
    const bool rows_are_contiguous = tensor.strides[2] == columns.size() * tensor.strides[3];
    const int run = rows_are_contiguous ? rows.size() : 1;
    for (int y = rows.begin; y < rows.end; y += run) {
      use(Matrix<T>{&tensor(batch_index, channel, y, columns.begin), tensor.strides[3],
                    tensor.strides[1]},
          data_ + row_offset(y), int64_t{run} * columns.size());
    }
  }

  const CpuContext* context_;
  int block_;
  Extent extent_;
  int64_t row_pitch_ = 0;
  std::vector<Value> memory_;
  Value* data_ = nullptr;
};

// One pixel of a window, in registers.
template <typename Vector, int kVectors>
struct Pixel {
  using Vec = Vector;
  using Real = Vec::Scalar;
  static constexpr int kCount = kVectors;

  Vec vectors[kCount];

  Pixel() {
    for_each_vector([&](int i, int /*channel*/) { vectors[i] = Real{0}; });
  }
  explicit Pixel(const Real* from) {
    for_each_vector([&](int i, int channel) { vectors[i] = Vec::load(from + channel); });
  }

  // Calls use(index of a vector, its first channel).
  template <typename Use>
  static void for_each_vector(const Use& use) {
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) use(i, i * Vec::kLanes);
  }

  void add(const Pixel& other, const Vec& weight) {
    for_each_vector([&](int i, int /*channel*/) {
      vectors[i] = multiply_add(other.vectors[i], weight, vectors[i]);
    });
  }

  void add_to(Real* to, const Vec& weight) const {
    for_each_vector([&](int i, int channel) {
      multiply_add(vectors[i], weight, Vec::load(to + channel)).store(to + channel);
    });
  }

  void store(Real* to) const {
    for_each_vector([&](int i, int channel) { vectors[i].store(to + channel); });
  }

  [[nodiscard]] Real dot(const Pixel& other) const {
    Vec sum = Real{0};
    for_each_vector(
        [&](int i, int /*channel*/) { sum = multiply_add(vectors[i], other.vectors[i], sum); });
    return sum.sum();
  }
};

// Calls body(std::type_identity<Pixel>), with the Pixel that suits the window and this CPU.
template <typename Real, typename Body>
void with_pixel_type(const Window<Real>& window, const Body& body) {
  for_best_instruction_set<Real>(window.context(), [&]<typename Vec>(std::type_identity<Vec>) {
    if (window.block() == 1) {
      body(std::type_identity<Pixel<Simd<Real, 1>, 1>>{});
    } else {
      body(std::type_identity<Pixel<Vec, kWideBlock<Real> / Vec::kLanes>>{});
    }
  });
}

}  // namespace encoding_ops::kernels::detection::cpu
