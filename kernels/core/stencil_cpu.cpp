// The Sampler of cpu/stencil.h.
//
// In NCHW, each channel of a tap is a scalar access to a different cache line. So the Sampler takes
// up to 16 channels of a few images at a time, in an NHWC buffer where a tap is contiguous:
//
//   gather    transpose the source into the buffer; then, run by run, fill the tap table, sum
//             the taps and transpose the sums out
//   scatter   zero the buffer; run by run, transpose the values in, fill the tap table and add
//             to the taps; then transpose the buffer out
//
// A thread owns a range of rows: of the outputs in a gather, and of the buffer in a scatter, which
// therefore needs no atomics (cpu/sources.h).
#include <bit>

#include "kernels/core/cpu/partial_sums.h"
#include "kernels/core/cpu/sources.h"
#include "kernels/core/cpu/stencil.h"
#include "kernels/core/cpu/tap_loops.h"

namespace encoding_ops::kernels {
namespace {

constexpr int kChunkChannels = 16;  // in float, one cache line per pixel
// The buffer gets a fraction of the cache, which it shares with the maps being read and written.
constexpr int kCacheDivisor = 4;

// The channels per pixel of the buffer: a power of two, so that few loops need compiling.
int64_t pitch_for(int64_t channels) {
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(std::min<int64_t>(channels, kChunkChannels)));
}

// Large stencils get shorter runs, so that their tap table stays in the cache. Small problems do
// too, since the tables must be zeroed first.
int64_t max_run_length(int64_t taps, const Frames& frames) {
  constexpr int64_t kMaxTableEntries = 4096;
  const int64_t longest =
      std::min(round_up(frames.count * frames.pixels(), kMaxLanes), kMaxRunLength);
  return std::clamp(kMaxTableEntries / taps / kMaxLanes * kMaxLanes, kMaxLanes, longest);
}

template <typename Real>
int64_t stack_for(const Stencil<Real>& stencil, const Frames& frames) {
  return stencil.takes_stacks ? frames.images_per_run(max_run_length(stencil.taps, frames)) : 1;
}

// Copies one chunk of a run's channels between a map and NHWC storage. The padding channels become
// zero, since they enter the dot products.
template <typename Real>
class RunTransposer {
 public:
  RunTransposer(const CpuContext& context, Span channels)
      : context_(context),
        channels_(channels),
        pitch_(pitch_for(channels.size())),
        padded_(channels.size() < pitch_ ? pitch_ : 0, kMaxRunLength) {}

  void load(const Run& run, const AnyMap<const Real>& map, Matrix<Real> to) {
    if (channels_.size() == pitch_) return run.load(context_, map, channels_, to);
    padded_.clear(channels_.size(), pitch_ - channels_.size());
    run.load(context_, map, channels_, padded_.all());
    copy_matrix(context_, padded_.all(), to, pitch_, run.size);
  }

  void store(const Run& run, Matrix<Real> from, const AnyMap<Real>& map) {
    if (!map || channels_.size() == pitch_) return run.store(context_, from, map, channels_);
    copy_matrix(context_, from, padded_.all(), pitch_, run.size);
    run.store(context_, padded_.all(), map, channels_);
  }

 private:
  const CpuContext& context_;
  Span channels_;
  int64_t pitch_;
  Rows<Real> padded_;  // the run with its padding channels: SIMD transposes only whole blocks
};

// One chunk of channels of some images, as dense NHWC. Each image or stack is preceded by one extra
// pixel, the place kNowhere, so that a gather needs no bounds test.
template <typename Real>
struct NhwcBuffer {
  Real* data;
  Frames frames;
  Span images;
  Span channels;
  int64_t stack;
  int64_t pitch = pitch_for(channels.size());

  [[nodiscard]] Real* at(int64_t image, int64_t place = 0) const {
    return data + ((image - images.begin) * (frames.pixels() + 1) + place - kNowhere) * pitch;
  }
  // The run's pixels, as a (channel, pixel) matrix.
  [[nodiscard]] Matrix<Real> pixels_in(const Run& run) const {
    return {at(run.image, int64_t{run.y} * frames.width + run.x), 1, pitch};
  }
  [[nodiscard]] Span places(Span rows) const {
    return {rows.begin * frames.width, rows.end * frames.width};
  }

  template <typename MakeWorker>
  void for_rows_in_parallel(const CpuContext& context, double cost_per_pixel,
                            const MakeWorker& make) const {
    parallel_stacks(context, frames, images, stack, cost_per_pixel, make);
  }

  void load(const CpuContext& context, const AnyMap<const Real>& source) const {
    for_rows_in_parallel(context, cost_of(pitch), [&] {
      return [&, transposer = RunTransposer<Real>(context, channels)](int64_t image,
                                                                      Span rows) mutable {
        if (rows.begin == 0) std::fill_n(at(image, kNowhere), pitch, Real{0});
        for_each_run(image, rows, frames, kMaxRunLength,
                     [&](const Run& run) { transposer.load(run, source, pixels_in(run)); });
      };
    });
  }
};

// One thread's working rows, and its passes over some rows of the NHWC buffer.
template <typename Real>
class Worker {
 public:
  Worker(const CpuContext& context, const Stencil<Real>& stencil, const NhwcBuffer<Real>& buffer)
      : context_(context),
        stencil_(stencil),
        buffer_(buffer),
        max_run_length_(max_run_length(stencil.taps, buffer.frames)),
        transposer_(context, buffer.channels),
        places_(stencil.taps, max_run_length_),
        weights_(stencil.taps, max_run_length_),
        dots_(stencil.taps, max_run_length_),
        values_(2, max_run_length_ * buffer.pitch) {}

  // `partial_dots` carries the dot products from one chunk of channels to the next.
  void gather(int64_t image, Span rows, const GatherOutputs<Real>& results,
              const View<Real, 4>& partial_dots) {
    const Real* const source = buffer_.at(image);
    for_each_run(image, rows, buffer_.frames, max_run_length_, [&](const Run& run) {
      if (results.partner) begin_dots(run, results, partial_dots);
      with_loops(run, [&](const auto& loops) {
        if (results.sums) loops.write_weighted_sums(source, run_sums().data);
        if (results.partner) loops.add_dots(source, run_values().data, dots_.all());
      });
      transposer_.store(run, run_sums(), results.sums);
      if (results.partner) end_dots(run, results, partial_dots);
    });
  }

  void scatter(int64_t image, Span rows, const Sources& sources, const AnyMap<const Real>& values,
               const AnyMap<Real>& result) {
    const Span owned = buffer_.places(rows);
    std::fill(buffer_.at(image, owned.begin), buffer_.at(image, owned.end), Real{0});
    if (!values) std::fill_n(run_values().data, max_run_length_ * buffer_.pitch, Real{1});
    sources.for_each(image, rows, [&](const Run& run) {
      if (values) transposer_.load(run, values, run_values());
      with_loops(run, [&](const auto& loops) {
        loops.scatter(run_values().data, buffer_.at(image), owned);
      });
      probe(run, owned);
    });
    partial_sums_.restore();
    for_each_run(image, rows, buffer_.frames, kMaxRunLength,
                 [&](const Run& run) { transposer_.store(run, buffer_.pixels_in(run), result); });
  }

 private:
  Matrix<Real> run_values() { return {values_[0], 1, buffer_.pitch}; }
  Matrix<Real> run_sums() { return {values_[1], 1, buffer_.pitch}; }

  // Keeps the sums from drifting (cpu/partial_sums.h).
  void probe(const Run& run, Span owned) {
    const Probe probe(run);
    for (int64_t tap = 0; tap < stencil_.taps; ++tap) {
      const int64_t place = places_[tap][probe.index];
      if (!owned.contains(place) || !probe.is_far_from(place, buffer_.frames.width)) continue;
      for (int64_t c = 0; c < buffer_.channels.size(); ++c) {
        partial_sums_.check(weights_[tap][probe.index] * run_values()(c, probe.index),
                            buffer_.at(run.image, place)[c]);
      }
    }
  }

  // `partial_dots` holds only the current round's images.
  [[nodiscard]] Run within_round(Run run) const {
    run.image -= buffer_.images.begin;
    return run;
  }

  void begin_dots(const Run& run, const GatherOutputs<Real>& results,
                  const View<Real, 4>& partial_dots) {
    transposer_.load(run, results.partner, run_values());
    if (buffer_.channels.begin == 0) return dots_.clear();
    within_round(run).load(context_, partial_dots, {0, stencil_.taps}, dots_.all());
  }

  void end_dots(const Run& run, const GatherOutputs<Real>& results,
                const View<Real, 4>& partial_dots) {
    if (buffer_.channels.end == results.partner.size(1)) return results.use_dots(run, dots_.all());
    within_round(run).store(context_, dots_.all(), partial_dots, {0, stencil_.taps});
  }

  // Fills the run's tap table, and calls visit(the TapLoops for this pitch and CPU).
  template <typename Visit>
  void with_loops(const Run& run, const Visit& visit) {
    const TapTable<Real> table{places_.all(), weights_.all()};
    stencil_.locate(run, table);
    with_pitch([&]<int kPitch>() {
      for_best_instruction_set<Real>(context_, [&]<typename Vec>(std::type_identity<Vec>) {
        visit(TapLoops<Vec, kPitch>(table, stencil_.taps, run.size));
      });
    });
  }

  template <int kPitch = kChunkChannels, typename Body>
  void with_pitch(const Body& body) const {
    if constexpr (kPitch > 1) {
      if (buffer_.pitch < kPitch) return with_pitch<kPitch / 2>(body);
    }
    body.template operator()<kPitch>();
  }

  const CpuContext& context_;
  const Stencil<Real>& stencil_;
  const NhwcBuffer<Real>& buffer_;
  int64_t max_run_length_;
  RunTransposer<Real> transposer_;
  Rows<int32_t> places_;
  Rows<Real> weights_;
  Rows<Real> dots_;
  Rows<Real> values_;
  PartialSums<Real> partial_sums_;
};

// Calls pass(worker, image, rows) on all rows of the buffer, in parallel.
template <typename Real, typename Pass>
void run_pass(const CpuContext& context, const Stencil<Real>& stencil,
              const NhwcBuffer<Real>& buffer, const Pass& pass) {
  constexpr int kCostToLocate = 4;
  buffer.for_rows_in_parallel(context, cost_of(stencil.taps, buffer.pitch + kCostToLocate), [&] {
    return [&, worker = Worker<Real>(context, stencil, buffer)](int64_t image, Span rows) mutable {
      pass(worker, image, rows);
    };
  });
}

}  // namespace

template <typename Real>
Sampler<Real>::Sampler(const CpuContext& context, const Frames& frames, int64_t channels)
    : context_(context),
      frames_(frames),
      images_per_round_(
          images_per_round(frames.count, kCacheDivisor * frames.pixels() * pitch_for(channels))),
      buffer_(
          context.scratch<Real>(images_per_round_ * (frames.pixels() + 1) * pitch_for(channels))) {}

template <typename Real>
void Sampler<Real>::gather(const Stencil<Real>& stencil, const AnyMap<const Real>& source,
                           const GatherOutputs<Real>& results) const {
  const Frames round{images_per_round_, frames_.height, frames_.width};
  const auto partial_dots = results.partner && source.size(1) > kChunkChannels
                                ? round.scratch<Real>(context_, stencil.taps)
                                : View<Real, 4>{};
  for_each_chunk(frames_.count, images_per_round_, [&](Span images) {
    for_each_chunk(source.size(1), kChunkChannels, [&](Span channels) {
      const NhwcBuffer<Real> buffer{buffer_, frames_, images, channels,
                                    stack_for(stencil, frames_)};
      buffer.load(context_, source);
      run_pass(context_, stencil, buffer, [&](Worker<Real>& worker, int64_t image, Span rows) {
        worker.gather(image, rows, results, partial_dots);
      });
    });
  });
}

template <typename Real>
void Sampler<Real>::scatter(const Stencil<Real>& stencil, const AnyMap<const Real>& values,
                            const AnyMap<Real>& sums) const {
  for_each_chunk(frames_.count, images_per_round_, [&](Span images) {
    const Sources sources(context_, frames_, images, max_run_length(stencil.taps, frames_),
                          stencil.reach);
    for_each_chunk(sums.size(1), kChunkChannels, [&](Span channels) {
      const NhwcBuffer<Real> buffer{buffer_, frames_, images, channels,
                                    stack_for(stencil, frames_)};
      run_pass(context_, stencil, buffer, [&](Worker<Real>& worker, int64_t image, Span rows) {
        worker.scatter(image, rows, sources, values, sums);
      });
    });
  });
}

template class Sampler<float>;
template class Sampler<double>;

}  // namespace encoding_ops::kernels
