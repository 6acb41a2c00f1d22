// A *window* is a rectangle of a tensor, for one block of channels, in the compute type. The CPU
// poolers do all their arithmetic on windows. Most are dense copies, laid out as
// [row][column][channel]. A window that is *in place* refers to the tensor's own memory instead.
#pragma once

#include <algorithm>
#include <memory>

#include "kernels/detection/cpu/copy.h"
#include "kernels/detection/pooling.h"

namespace encoding_ops::kernels::detection::cpu {

// The channels in a block: two cache lines of each pixel, to amortise the cost of the geometry.
template <typename Real>
inline constexpr int kWideBlock = 128 / sizeof(Real);

// With few channels a wide block would be mostly padding.
template <typename Real>
int block_size(int64_t channels) {
  if (channels == 1) return 1;
  if (channels <= kWideBlock<Real> / 4) return kNarrowBlock;
  return channels <= kWideBlock<Real> / 2 ? kWideBlock<Real> / 2 : kWideBlock<Real>;
}

// A rectangle of one image or roi, for the channels from `channel` on.
struct Extent {
  int batch_index = 0;  // the image of a map, or the roi of some bins
  int64_t channel = 0;
  Span rows;
  Span columns;

  [[nodiscard]] int64_t pixels() const { return int64_t{rows.size()} * columns.size(); }
};

// Where a window's pixels are. A loop's own copy of this stays in registers across its stores.
template <typename Value>
struct Addresses {
  Value* data;
  int64_t origin;
  int64_t row_pitch;
  int64_t pixel_pitch;

  [[nodiscard]] Value* at(int y, int x) const {
    return data + (origin + y * row_pitch + x * pixel_pitch);
  }
};

template <typename Value>
class Window {
 public:
  Window(const CpuContext& context, int block) : context_(&context), block_(block) {}

  [[nodiscard]] const CpuContext& context() const { return *context_; }
  [[nodiscard]] int block() const { return block_; }
  [[nodiscard]] const Extent& extent() const { return extent_; }
  // Those of the block that the tensor has, and the distance between them.
  [[nodiscard]] int channels() const { return channels_; }
  [[nodiscard]] int64_t channel_pitch() const { return channel_pitch_; }
  [[nodiscard]] int64_t pixel_pitch() const { return pixel_pitch_; }
  [[nodiscard]] int64_t row_pitch() const { return row_pitch_; }
  [[nodiscard]] bool is_in_place() const { return is_in_place_; }

  [[nodiscard]] Value* data() const { return data_; }
  [[nodiscard]] Addresses<Value> pixels() const {
    return {data_, -(extent_.rows.begin * row_pitch_ + extent_.columns.begin * pixel_pitch_),
            row_pitch_, pixel_pitch_};
  }
  [[nodiscard]] Value* at(int y, int x) const { return pixels().at(y, x); }

  // Becomes dense, and aligned to a cache line. The values are not initialised.
  void move_to(const Extent& extent, int64_t tensor_channels) {
    constexpr unsigned kCacheLine = 64;
    set_extent(extent, tensor_channels);
    is_in_place_ = false;
    channel_pitch_ = 1;
    pixel_pitch_ = block_;
    row_pitch_ = int64_t{extent.columns.size()} * block_;
    const size_t needed = size() + kCacheLine / sizeof(Value);
    if (needed > capacity_) {
      memory_ = std::make_unique_for_overwrite<Value[]>(needed);
      capacity_ = needed;
    }
    data_ = memory_.get() + (kCacheLine - misalignment(memory_.get(), kCacheLine)) / sizeof(Value);
  }

  // For at most a narrow block. The window of a const tensor must not be written to.
  template <typename T>
  void refer_to(const View<T, 4>& tensor, const Extent& extent) {
    set_extent(extent, tensor.sizes[1]);
    is_in_place_ = true;
    channel_pitch_ = tensor.strides[1];
    pixel_pitch_ = tensor.strides[3];
    row_pitch_ = tensor.strides[2];
    data_ = const_cast<Value*>(
        &tensor(extent.batch_index, extent.channel, extent.rows.begin, extent.columns.begin));
  }

  // The rest is not for a window in place.
  void clear() { std::fill_n(data_, size(), Value{0}); }

  // Channels that the tensor does not have become zeros.
  template <typename T>
  void read(const View<const T, 4>& tensor, const Extent& extent) {
    move_to(extent, tensor.sizes[1]);
    if (channels_ < block_) clear();
    copy_pixels(tensor);
  }

  template <typename T>
  void write(const View<T, 4>& tensor) const {
    copy_pixels(tensor);
  }

 private:
  [[nodiscard]] size_t size() const { return extent_.rows.size() * row_pitch_; }

  void set_extent(const Extent& extent, int64_t tensor_channels) {
    extent_ = extent;
    channels_ = static_cast<int>(std::min<int64_t>(block_, tensor_channels - extent.channel));
  }

  // Copies the whole rectangle at once if its pixels are evenly spaced, and otherwise each row.
  template <typename T>
  void copy_pixels(const View<T, 4>& tensor) const {
    for_best_instruction_set<Value>(*context_, [&]<typename Vec>(std::type_identity<Vec>) {
      const auto& [batch_index, channel, rows, columns] = extent_;
      const bool rows_are_contiguous = tensor.strides[2] == columns.size() * tensor.strides[3];
      const int step = rows_are_contiguous ? rows.size() : 1;
      for (int y = rows.begin; y < rows.end; y += step) {
        const Matrix<T> part{&tensor(batch_index, channel, y, columns.begin), tensor.strides[1],
                             tensor.strides[3]};
        copy<Vec>(part, at(y, columns.begin), block_, channels_, int64_t{step} * columns.size());
      }
    });
  }

  const CpuContext* context_;
  int block_;
  int channels_ = 0;
  bool is_in_place_ = false;
  Extent extent_;
  int64_t channel_pitch_ = 1;
  int64_t pixel_pitch_ = 0;
  int64_t row_pitch_ = 0;
  std::unique_ptr<Value[]> memory_;
  size_t capacity_ = 0;
  Value* data_ = nullptr;
};

}  // namespace encoding_ops::kernels::detection::cpu
