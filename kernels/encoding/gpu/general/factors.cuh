// The factors of a product (product.cuh), on their way from global to shared memory.
//
// A *line* is a row of the left factor or a column of the right one. The sum takes *steps* along
// it, a *stage* of them at a time.
#pragma once

#include "kernels/encoding/gpu/general/quads.cuh"

namespace encoding_ops::kernels::encoding {

inline constexpr int kProductThreads = 256;
inline constexpr int kStageSteps = 16;
inline constexpr int kPrefetchedStages = 3;
inline constexpr int kFarSteps = (kPrefetchedStages + 1) * kStageSteps;

enum class Along : uint8_t { kLines, kSteps };

// kAdjacent says which values are neighbours in memory.
template <typename Stored, Along kAdjacent>
struct Factor {
  using Element = Stored;
  static constexpr Along kInner = kAdjacent;
  static constexpr bool kCentred = false;

  const Stored* data;
  int64_t pitch;

  [[nodiscard]] __device__ bool has_whole_quads(int lines, int64_t steps) const {
    return Rows(data, pitch, kInner == Along::kLines ? lines : steps).whole_quads;
  }
};

// x, minus a centre with a value for each feature. Zeros pad the centre to whole tiles, and one
// stage more.
template <typename Stored, Along kAdjacent, Along kFeatures>
struct CentredFactor : Factor<Stored, kAdjacent> {
  static constexpr bool kCentred = true;
  static constexpr Along kCentreAlong = kFeatures;

  const Compute<Stored>* centre;
};

// One stage of kLines lines in shared memory, in the same orientation as in global memory.
template <typename Real, int kLines, Along kInner>
struct Stage {
  static constexpr int kQuads = kLines * kStageSteps / kQuad;
  static constexpr int kQuadsPerRow = (kInner == Along::kLines ? kLines : kStageSteps) / kQuad;

  static constexpr int kPaddedQuads = kQuads + kQuads / kQuadsPerRow / kQuad;

  // Four steps of four lines.
  struct Block {
    Quad<Real> lines[kQuad];
  };

  Quad<Real>* quads;

  // A gap after every fourth row spreads a warp's blocks over all banks.
  [[nodiscard]] __device__ Quad<Real>* at(unsigned row, unsigned quad) const {
    return quads + row * kQuadsPerRow + row / kQuad + quad;
  }

  // Both arguments count in fours.
  [[nodiscard]] __device__ __forceinline__ Block block(unsigned lines, unsigned steps) const {
    Block result;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if constexpr (kInner == Along::kSteps) {
        result.lines[i] = at(kQuad * lines, steps)[i * kQuadsPerRow];
      } else {
        const Quad<Real> step = at(kQuad * steps, lines)[i * kQuadsPerRow];
#pragma unroll
        for (int line = 0; line < kQuad; ++line) result.lines[line].at[i] = step.at[line];
      }
    }
    return result;
  }
};

// Carries a factor's stages through registers, so that the next is in flight during a product.
template <int kLines, typename Source, bool kWholeQuads>
class Stager {
  using Stored = Source::Element;
  using Real = Compute<Stored>;
  static constexpr bool kLinesInner = Source::kInner == Along::kLines;

 public:
  using Target = Stage<Real, kLines, Source::kInner>;

  __device__ Stager(const Source& factor, int64_t first_line, int lines)
      : next_(factor.data + (kLinesInner ? row(0) * factor.pitch + first_line + column()
                                         : (first_line + row(0)) * factor.pitch + column())),
        pitch_(factor.pitch),
        lines_left_(lines - (kLinesInner ? column() : row(0))) {
    if constexpr (Source::kCentred) {
      centre_ = factor.centre + (Source::kCentreAlong == Along::kLines ? first_line : 0) +
                (Source::kCentreAlong == Source::kInner ? column() : row(0));
    }
  }

  // `steps` remain from this stage on, or more if that is kFarSteps.
  __device__ __forceinline__ void fetch(int steps) {
    const int64_t stage_stride = kStageSteps * (kLinesInner ? pitch_ : 1);
#pragma unroll
    for (int n = 0; n < kItems; ++n) {
      const Stored* const from = next_ + n * kRowsAtOnce * pitch_;
      const int count = kLinesInner ? (row(n) < steps ? lines_left_ : 0)
                                    : (n * kRowsAtOnce < lines_left_ ? steps - column() : 0);
      fetched_[n].fetch(from, count);
      // x comes from far, and one stage takes less time than that.
      if (Source::kCentred && steps == kFarSteps && count > 0) {
        prefetch_to_l2(from + kPrefetchedStages * stage_stride);
      }
    }
    next_ += stage_stride;
    if constexpr (Source::kCentred) fetch_centres();
  }

  __device__ __forceinline__ void store(const Target& stage) const {
#pragma unroll
    for (int n = 0; n < kItems; ++n) {
      Quad<Real> quad = fetched_[n].values();
      if constexpr (Source::kCentred) {
#pragma unroll
        for (int i = 0; i < kQuad; ++i) {
          quad.at[i] -= centres_.at[Source::kCentreAlong == Source::kInner ? i : n];
        }
      }
      *Target{stage.at(n * kRowsAtOnce, 0)}.at(row(0), column() / kQuad) = quad;
    }
  }

 private:
  static constexpr int kItems = Target::kQuads / kProductThreads;
  static constexpr int kRowsAtOnce = kProductThreads / Target::kQuadsPerRow;

  __device__ static int row(int n) { return threadIdx.x / Target::kQuadsPerRow + n * kRowsAtOnce; }
  __device__ static int column() { return threadIdx.x % Target::kQuadsPerRow * kQuad; }

  __device__ __forceinline__ void fetch_centres() {
    if constexpr (Source::kCentreAlong == Source::kInner) {
      centres_ = *reinterpret_cast<const Quad<Real>*>(centre_);
    } else {
#pragma unroll
      for (int n = 0; n < kItems; ++n) centres_.at[n] = centre_[n * kRowsAtOnce];
    }
    if (Source::kCentreAlong == Along::kSteps) centre_ += kStageSteps;
  }

  const Stored* next_;  // this thread's quad
  int64_t pitch_;
  int lines_left_;  // from this thread's first on
  const Real* centre_ = nullptr;
  Quad<Real> centres_;
  FetchedQuad<Stored, kWholeQuads> fetched_[kItems];
};

}  // namespace encoding_ops::kernels::encoding
