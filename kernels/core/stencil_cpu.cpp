#include <bit>

#include "kernels/core/cpu/partial_sums.h"
#include "kernels/core/cpu/sources.h"
#include "kernels/core/cpu/stencil.h"
#include "kernels/core/cpu/tap_loops.h"

namespace encoding_ops::kernels {
namespace {

constexpr int kGroup = 16;  // channels: in float, a cache line for each pixel
// A canvas shares the cache with the maps that stream past it.
constexpr int kCacheSharers = 4;

int64_t lanes_for(int64_t channels) {
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(std::min<int64_t>(channels, kGroup)));
}

// Large stencils get shorter runs, so that their table stays in the cache.
int64_t longest_run(int64_t taps) {
  constexpr int64_t kTableEntries = 4096;
  return std::clamp(kTableEntries / taps / kMaxLanes * kMaxLanes, kMaxLanes, kMaxRunLength);
}

// Copies one group of channels of a run between a map and (channel, pixel) storage that has `lanes`
// values side by side. Spare lanes become zero, since they go into the dot products.
template <typename Real>
class Interleaver {
 public:
  Interleaver(const CpuContext& context, Span channels)
      : context_(context),
        channels_(channels),
        lanes_(lanes_for(channels.size())),
        padded_(channels.size() < lanes_ ? lanes_ : 0, kMaxRunLength) {}

  void load(const Run& run, const AnyMap<const Real>& map, Matrix<Real> to) {
    if (channels_.size() == lanes_) return run.load(context_, map, channels_, to);
    padded_.clear(channels_.size(), lanes_ - channels_.size());
    run.load(context_, map, channels_, padded_.all());
    copy_matrix(context_, padded_.all(), to, lanes_, run.size);
  }

  void store(const Run& run, Matrix<Real> from, const AnyMap<Real>& map) {
    if (!map || channels_.size() == lanes_) return run.store(context_, from, map, channels_);
    copy_matrix(context_, from, padded_.all(), lanes_, run.size);
    run.store(context_, padded_.all(), map, channels_);
  }

 private:
  const CpuContext& context_;
  Span channels_;
  int64_t lanes_;
  Rows<Real> padded_;  // only whole blocks are transposed in vectors
};

// One group of channels of some images. Each image starts with the pixel kNowhere.
template <typename Real>
struct Canvas {
  Real* data;
  Frames frames;
  Span images;
  Span channels;
  int64_t lanes = lanes_for(channels.size());

  [[nodiscard]] Real* at(int64_t image, int64_t place = 0) const {
    return data + ((image - images.begin) * (frames.pixels() + 1) + place - kNowhere) * lanes;
  }
  // As (channel, pixel of the run).
  [[nodiscard]] Matrix<Real> part(const Run& run) const {
    return {at(run.image, int64_t{run.y} * frames.width + run.x), 1, lanes};
  }
  [[nodiscard]] Span places(Span rows) const {
    return {rows.begin * frames.width, rows.end * frames.width};
  }

  template <typename MakeWorker>
  void share(const CpuContext& context, double cost_per_value, const MakeWorker& make) const {
    parallel_rows(context, images, frames.height, cost_of(cost_per_value, lanes, frames.width),
                  make);
  }

  void load(const CpuContext& context, const AnyMap<const Real>& source) const {
    share(context, 1, [&] {
      return [&, copier = Interleaver<Real>(context, channels)](int64_t image, Span rows) mutable {
        if (rows.begin == 0) std::fill_n(at(image, kNowhere), lanes, Real{0});
        for_each_run(image, rows, frames.width, kMaxRunLength,
                     [&](const Run& run) { copier.load(run, source, part(run)); });
      };
    });
  }
};

// One thread's buffers, and its passes over some rows of a canvas.
template <typename Real>
class Worker {
 public:
  Worker(const CpuContext& context, const Stencil<Real>& stencil, const Canvas<Real>& canvas)
      : context_(context),
        stencil_(stencil),
        canvas_(canvas),
        longest_(longest_run(stencil.taps)),
        copier_(context, canvas.channels),
        places_(stencil.taps, longest_),
        weights_(stencil.taps, longest_),
        dots_(stencil.taps, longest_),
        values_(2, longest_ * canvas.lanes) {}

  // `earlier_dots` carries the dot products from one group of channels to the next.
  void gather(int64_t image, Span rows, const Gathered<Real>& results,
              const View<Real, 4>& earlier_dots) {
    const Real* const source = canvas_.at(image);
    for_each_run(image, rows, canvas_.frames.width, longest_, [&](const Run& run) {
      if (results.partner) begin_dots(run, results, earlier_dots);
      with_loops(run, [&](const auto& loops) {
        if (results.sums) loops.write_weighted_sums(source, sums().data);
        if (results.partner) loops.add_dots(source, own().data, dots_.all());
      });
      copier_.store(run, sums(), results.sums);
      if (results.partner) end_dots(run, results, earlier_dots);
    });
  }

  void scatter(int64_t image, Span rows, const Sources& sources, const AnyMap<const Real>& values,
               const AnyMap<Real>& result) {
    const Span owned = canvas_.places(rows);
    std::fill(canvas_.at(image, owned.begin), canvas_.at(image, owned.end), Real{0});
    if (!values) std::fill_n(own().data, longest_ * canvas_.lanes, Real{1});
    sources.for_each(image, rows, [&](const Run& run) {
      if (values) copier_.load(run, values, own());
      with_loops(run,
                 [&](const auto& loops) { loops.scatter(own().data, canvas_.at(image), owned); });
      probe(run, owned);
    });
    partial_sums_.restore();
    for_each_run(image, rows, canvas_.frames.width, kMaxRunLength,
                 [&](const Run& run) { copier_.store(run, canvas_.part(run), result); });
  }

 private:
  Matrix<Real> own() { return {values_[0], 1, canvas_.lanes}; }
  Matrix<Real> sums() { return {values_[1], 1, canvas_.lanes}; }

  void probe(const Run& run, Span owned) {
    const Probe probe(run);
    for (int64_t tap = 0; tap < stencil_.taps; ++tap) {
      const int64_t place = places_[tap][probe.index];
      if (!owned.contains(place) || !probe.is_far_from(place, canvas_.frames.width)) continue;
      for (int64_t c = 0; c < canvas_.channels.size(); ++c) {
        partial_sums_.check(weights_[tap][probe.index] * own()(c, probe.index),
                            canvas_.at(run.image, place)[c]);
      }
    }
  }

  [[nodiscard]] Run within_round(Run run) const {
    run.image -= canvas_.images.begin;
    return run;
  }

  void begin_dots(const Run& run, const Gathered<Real>& results, const View<Real, 4>& earlier) {
    copier_.load(run, results.partner, own());
    if (canvas_.channels.begin == 0) return dots_.clear();
    within_round(run).load(context_, earlier, {0, stencil_.taps}, dots_.all());
  }

  void end_dots(const Run& run, const Gathered<Real>& results, const View<Real, 4>& earlier) {
    if (canvas_.channels.end == results.partner.size(1)) return results.use_dots(run, dots_.all());
    within_round(run).store(context_, dots_.all(), earlier, {0, stencil_.taps});
  }

  // Calls visit(TapLoops).
  template <typename Visit>
  void with_loops(const Run& run, const Visit& visit) {
    const TapTable<Real> table{places_.all(), weights_.all()};
    stencil_.locate(run, table);
    with_lanes([&]<int kLanes>() {
      for_best_instruction_set<Real>(context_, [&]<typename Vec>(std::type_identity<Vec>) {
        visit(TapLoops<Vec, kLanes>(table, stencil_.taps, run.size));
      });
    });
  }

  template <int kLanes = kGroup, typename Body>
  void with_lanes(const Body& body) const {
    if constexpr (kLanes > 1) {
      if (canvas_.lanes < kLanes) return with_lanes<kLanes / 2>(body);
    }
    body.template operator()<kLanes>();
  }

  const CpuContext& context_;
  const Stencil<Real>& stencil_;
  const Canvas<Real>& canvas_;
  int64_t longest_;
  Interleaver<Real> copier_;
  Rows<int32_t> places_;
  Rows<Real> weights_;
  Rows<Real> dots_;
  Rows<Real> values_;
  PartialSums<Real> partial_sums_;
};

// Calls pass(worker, image, rows) all over a canvas.
template <typename Real, typename Pass>
void run_pass(const CpuContext& context, const Stencil<Real>& stencil, const Canvas<Real>& canvas,
              const Pass& pass) {
  canvas.share(context, cost_of(stencil.taps), [&] {
    return [&, worker = Worker<Real>(context, stencil, canvas)](int64_t image, Span rows) mutable {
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
          images_per_round(frames.count, kCacheSharers * frames.pixels() * lanes_for(channels))),
      canvas_(
          context.scratch<Real>(images_per_round_ * (frames.pixels() + 1) * lanes_for(channels))) {}

template <typename Real>
void Sampler<Real>::gather(const Stencil<Real>& stencil, const AnyMap<const Real>& source,
                           const Gathered<Real>& results) const {
  const Frames round{images_per_round_, frames_.height, frames_.width};
  const auto earlier_dots = results.partner && source.size(1) > kGroup
                                ? round.scratch<Real>(context_, stencil.taps)
                                : View<Real, 4>{};
  for_each_chunk(frames_.count, images_per_round_, [&](Span images) {
    for_each_chunk(source.size(1), kGroup, [&](Span channels) {
      const Canvas<Real> canvas{canvas_, frames_, images, channels};
      canvas.load(context_, source);
      run_pass(context_, stencil, canvas, [&](Worker<Real>& worker, int64_t image, Span rows) {
        worker.gather(image, rows, results, earlier_dots);
      });
    });
  });
}

template <typename Real>
void Sampler<Real>::scatter(const Stencil<Real>& stencil, const AnyMap<const Real>& values,
                            const AnyMap<Real>& sums) const {
  for_each_chunk(frames_.count, images_per_round_, [&](Span images) {
    const Sources sources(context_, frames_, images, longest_run(stencil.taps), stencil.reach);
    for_each_chunk(sums.size(1), kGroup, [&](Span channels) {
      const Canvas<Real> canvas{canvas_, frames_, images, channels};
      run_pass(context_, stencil, canvas, [&](Worker<Real>& worker, int64_t image, Span rows) {
        worker.scatter(image, rows, sources, values, sums);
      });
    });
  });
}

template class Sampler<float>;
template class Sampler<double>;

}  // namespace encoding_ops::kernels
