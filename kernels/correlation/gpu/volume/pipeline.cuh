// The pipeline that brings the channels of a block's pixels into shared memory, from maps of any
// strides.
#pragma once

#include "kernels/correlation/gpu/box.cuh"
#include "kernels/correlation/gpu/image.cuh"
#include "kernels/correlation/gpu/volume/block.cuh"

namespace encoding_ops::kernels::correlation {

template <typename T>
struct PipelineInputs {
  Image<T> queries;  // fills the first `query_rows` smem rows; the backward kernel has none
  Image<T> keys;
  int query_rows;
  int channels;
  bool nhwc;

  [[nodiscard]] __device__ Image<T> of_smem_row(int smem_row) const {
    return smem_row < query_rows ? queries : keys;
  }
};

// A stage has an smem row for each pixel and one row of zeros, each as many steps long as fit.
//
// NHWC maps are copied with cp.async. If their channels take several stages and there is room for
// two, the stages are double-buffered. Other maps are transposed through registers into a single
// stage. A thread then loads kVectorsPerLoad vectors at a time, which takes a register for each of
// their channels.
template <typename T, int kVectorsPerLoad>
class ChannelPipeline {
 public:
  // Row number `smem_rows` is the row of zeros.
  __device__ ChannelPipeline(const BlockContext& block, const PipelineInputs<T>& inputs,
                             int smem_rows)
      : block_(block), inputs_(inputs), smem_rows_(smem_rows) {
    const int steps = (inputs.channels + kStepChannels<T> - 1) / kStepChannels<T>;
    const int available = block.plan.shared.bytes - block.plan.shared.stages;
    const auto wants_two_stages = [&] { return inputs.nhwc && stage_steps_ < steps; };
    while (stage_steps_ > 1 && (stage_steps_ >= 2 * steps ||
                                stage_bytes() * (wants_two_stages() ? 2 : 1) > available)) {
      stage_steps_ /= 2;
    }
    double_buffered_ = wants_two_stages() && 2 * stage_bytes() <= available;
  }

  [[nodiscard]] __device__ int pitch() const { return smem_row_pitch(stage_steps_); }

  // The main loop. Calls use(address of the step in smem row 0, its first channel) for each step.
  // It starts with a barrier. With double buffering, the first iteration is the prologue and only
  // loads.
  template <typename Use>
  __device__ __forceinline__ void run(const Use& use) const {
    const int stage_channels = stage_steps_ * kStepChannels<T>;
    const int lookahead = double_buffered_ ? stage_channels : 0;
    SharedAddress write_stage = block_.shared + block_.plan.shared.stages;
    SharedAddress read_stage = write_stage + (double_buffered_ ? stage_bytes() : 0);
    for (int first = -lookahead; first < inputs_.channels; first += stage_channels) {
      wait_for_block();
      if (first + lookahead < inputs_.channels) load_stage(write_stage, first + lookahead);
      if (!double_buffered_) wait_for_block();
      const int end = min(first + stage_channels, inputs_.channels);
      SharedAddress step = read_stage;
      for (int channel = max(first, 0); channel < end; channel += kStepChannels<T>) {
        use(step, channel);
        step += kStepBytes;
      }
      const SharedAddress written = write_stage;
      write_stage = read_stage;
      read_stage = written;
    }
  }

 private:
  [[nodiscard]] __device__ int stage_bytes() const { return (smem_rows_ + 1) * pitch(); }

  __device__ static void wait_for_block() {
    cp_async_wait<0>();
    __syncthreads();
  }

  [[nodiscard]] __device__ int pixel_index_of(int smem_row) const {
    return load_shared<int>(block_.pixel_index_address(smem_row));
  }

  __device__ __forceinline__ void load_stage(SharedAddress stage, int first) const {
    const int remaining = inputs_.channels - first;
    const int steps = min(stage_steps_, (remaining + kStepChannels<T> - 1) / kStepChannels<T>);
    if (threadIdx.x < steps * kStepVectors) {
      store_shared(stage + smem_rows_ * pitch() + threadIdx.x * kVectorBytes, uint4{});
    }
    inputs_.nhwc ? copy_nhwc(stage, first, steps) : transpose_strided(stage, first, steps);
    cp_async_commit();
  }

  __device__ __forceinline__ void copy_nhwc(SharedAddress stage, int first, int steps) const {
    const int log2_vectors = __ffs(stage_steps_ * kStepVectors) - 1;
    const int vector = threadIdx.x & (stage_steps_ * kStepVectors - 1);
    if (vector >= steps * kStepVectors) return;
    const int channel = first + vector * kVectorChannels<T>;
    const int stride = kThreads >> log2_vectors;
    int smem_row = threadIdx.x >> log2_vectors;
    SharedAddress to = stage + smem_row * pitch() + vector * kVectorBytes;
    if (channel >= inputs_.channels) {
      for (; smem_row < smem_rows_; smem_row += stride, to += stride * pitch())
        store_shared(to, uint4{});
      return;
    }
    const auto copy_up_to = [&](int end, const Image<T>& image) {
      const T* const from = image.data + channel;
      const auto pixel_stride = static_cast<unsigned>(image.pixel_stride);
#pragma unroll 1
      for (; smem_row < end; smem_row += stride, to += stride * pitch()) {
        cp_async(to,
                 from + uint64_t{pixel_stride} * static_cast<unsigned>(pixel_index_of(smem_row)));
      }
    };
    copy_up_to(inputs_.query_rows, inputs_.queries);
    copy_up_to(smem_rows_, inputs_.keys);
  }

  // Adjacent lanes take adjacent smem rows. Those are mostly adjacent pixels, so loads from NCHW
  // are coalesced.
  __device__ __forceinline__ void transpose_strided(SharedAddress stage, int first,
                                                    int steps) const {
    const RowMajor order(smem_rows_);
#pragma unroll 1
    for (int item = threadIdx.x; item < smem_rows_ * steps * (kStepVectors / kVectorsPerLoad);
         item += kThreads) {
      const auto [part, smem_row] = order.point(item);
      const int vector = part * kVectorsPerLoad;
      uint4 vectors[kVectorsPerLoad];
      inputs_.of_smem_row(smem_row).read(vectors, pixel_index_of(smem_row),
                                         first + vector * kVectorChannels<T>, inputs_.channels);
#pragma unroll
      for (int i = 0; i < kVectorsPerLoad; ++i) {
        store_shared(stage + smem_row * pitch() + (vector + i) * kVectorBytes, vectors[i]);
      }
    }
  }

  const BlockContext& block_;
  const PipelineInputs<T>& inputs_;
  int smem_rows_;
  int stage_steps_ = kMaxStepsPerStage;
  bool double_buffered_;
};

}  // namespace encoding_ops::kernels::correlation
