// The operands of a GEMM (gemm.cuh), on their way from global memory through registers to shared
// memory.
//
// An operand's *depth* is the dimension that is summed over, which BLAS calls k. Its *outer*
// dimension is m for the left operand and n for the right one. A stage holds kStageDepth of the
// depth.
#pragma once

#include "kernels/encoding/gpu/general/vec4.cuh"

namespace encoding_ops::kernels::encoding {

inline constexpr int kGemmThreads = 256;
inline constexpr int kStageDepth = 16;
inline constexpr int kPrefetchedStages = 3;
inline constexpr int kLookaheadDepth = (kPrefetchedStages + 1) * kStageDepth;

enum class Dim : uint8_t { kOuter, kDepth };

// An operand in global memory.
template <typename Stored, Dim kContiguousDim>
struct GemmOperand {
  using Element = Stored;
  static constexpr Dim kContiguous = kContiguousDim;
  static constexpr bool kCentred = false;

  const Stored* data;
  int64_t pitch;

  [[nodiscard]] __device__ bool is_vectorized(int outer_size, int64_t depth) const {
    return GlobalMatrix(data, pitch, kContiguous == Dim::kOuter ? outer_size : depth).vectorized;
  }
};

// x, from which each feature's centre is subtracted as it is loaded. The centre is padded with
// zeros to whole tiles and one stage more, so that its loads need no predicate.
template <typename Stored, Dim kContiguousDim, Dim kFeatureDim>
struct CentredOperand : GemmOperand<Stored, kContiguousDim> {
  static constexpr bool kCentred = true;
  static constexpr Dim kCentreDim = kFeatureDim;

  const Compute<Stored>* centre;
};

// One stage of an operand in shared memory, in the same orientation as in global memory.
template <typename Real, int kOuterSize, Dim kContiguous>
struct Stage {
  static constexpr int kVecs = kOuterSize * kStageDepth / kVecSize;
  static constexpr int kVecsPerRow =
      (kContiguous == Dim::kOuter ? kOuterSize : kStageDepth) / kVecSize;

  static constexpr int kPaddedVecs = kVecs + kVecs / kVecsPerRow / kVecSize;

  // 4x4 values: for each of four outer indices, a Vec4 along the depth.
  struct MicroTile {
    Vec4<Real> outer[kVecSize];
  };

  Vec4<Real>* vecs;

  // A Vec4 of padding after every fourth row avoids bank conflicts among a warp's micro-tiles.
  [[nodiscard]] __device__ Vec4<Real>* at(unsigned row, unsigned vec) const {
    return vecs + row * kVecsPerRow + row / kVecSize + vec;
  }

  // Both arguments count micro-tiles.
  [[nodiscard]] __device__ __forceinline__ MicroTile micro_tile(unsigned outer,
                                                                unsigned depth) const {
    MicroTile result;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if constexpr (kContiguous == Dim::kDepth) {
        result.outer[i] = at(kVecSize * outer, depth)[i * kVecsPerRow];
      } else {
        const Vec4<Real> across = at(kVecSize * depth, outer)[i * kVecsPerRow];
#pragma unroll
        for (int j = 0; j < kVecSize; ++j) result.outer[j].at[i] = across.at[j];
      }
    }
    return result;
  }
};

// Loads an operand's stages through registers, so that the next stage is in flight while the
// current one is multiplied. Unlike cp.async, this can widen and centre the values.
template <int kOuterSize, typename Source, bool kVectorized>
class StageLoader {
  using Stored = Source::Element;
  using Real = Compute<Stored>;
  static constexpr bool kOuterContiguous = Source::kContiguous == Dim::kOuter;

 public:
  using Target = Stage<Real, kOuterSize, Source::kContiguous>;

  __device__ StageLoader(const Source& operand, int64_t first_outer, int outer_size)
      : next_(operand.data + (kOuterContiguous
                                  ? row(0) * operand.pitch + first_outer + column()
                                  : (first_outer + row(0)) * operand.pitch + column())),
        pitch_(operand.pitch),
        outer_left_(outer_size - (kOuterContiguous ? column() : row(0))) {
    if constexpr (Source::kCentred) {
      centre_ = operand.centre + (Source::kCentreDim == Dim::kOuter ? first_outer : 0) +
                (Source::kCentreDim == Source::kContiguous ? column() : row(0));
    }
  }

  // Starts loading the next stage. `depth` is what remains from that stage on, clamped to
  // kLookaheadDepth.
  __device__ __forceinline__ void fetch(int depth) {
    const int64_t stage_stride = kStageDepth * (kOuterContiguous ? pitch_ : 1);
#pragma unroll
    for (int n = 0; n < kPasses; ++n) {
      const Stored* const from = next_ + n * kRowsPerPass * pitch_;
      const int count = kOuterContiguous ? (row(n) < depth ? outer_left_ : 0)
                                         : (n * kRowsPerPass < outer_left_ ? depth - column() : 0);
      fetched_[n].fetch(from, count);
      // x comes from DRAM, whose latency is longer than one stage takes.
      if (Source::kCentred && depth == kLookaheadDepth && count > 0) {
        prefetch_to_l2(from + kPrefetchedStages * stage_stride);
      }
    }
    next_ += stage_stride;
    if constexpr (Source::kCentred) fetch_centres();
  }

  __device__ __forceinline__ void store(const Target& stage) const {
#pragma unroll
    for (int n = 0; n < kPasses; ++n) {
      Vec4<Real> vec = fetched_[n].values();
      if constexpr (Source::kCentred) {
#pragma unroll
        for (int i = 0; i < kVecSize; ++i) {
          vec.at[i] -= centres_.at[Source::kCentreDim == Source::kContiguous ? i : n];
        }
      }
      *Target{stage.at(n * kRowsPerPass, 0)}.at(row(0), column() / kVecSize) = vec;
    }
  }

 private:
  static constexpr int kPasses = Target::kVecs / kGemmThreads;
  static constexpr int kRowsPerPass = kGemmThreads / Target::kVecsPerRow;

  __device__ static int row(int n) { return threadIdx.x / Target::kVecsPerRow + n * kRowsPerPass; }
  __device__ static int column() { return threadIdx.x % Target::kVecsPerRow * kVecSize; }

  __device__ __forceinline__ void fetch_centres() {
    if constexpr (Source::kCentreDim == Source::kContiguous) {
      centres_ = *reinterpret_cast<const Vec4<Real>*>(centre_);
    } else {
#pragma unroll
      for (int n = 0; n < kPasses; ++n) centres_.at[n] = centre_[n * kRowsPerPass];
    }
    if (Source::kCentreDim == Dim::kDepth) centre_ += kStageDepth;
  }

  const Stored* next_;  // this thread's first Vec4 of the next stage
  int64_t pitch_;
  int outer_left_;  // from this thread's first on
  const Real* centre_ = nullptr;
  Vec4<Real> centres_;
  RawVec4<Stored, kVectorized> fetched_[kPasses];
};

}  // namespace encoding_ops::kernels::encoding
