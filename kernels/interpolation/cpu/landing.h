// Where a vector of pixels *lands*, each at its own position plus its flow, and which lanes are
// active.
#pragma once

#include "kernels/core/cpu/positions.h"
#include "kernels/interpolation/domain.h"

namespace encoding_ops::kernels::interpolation::cpu {

// Inactive lanes are clamped into the domain, so that their corners are safe to use.
template <typename Vec>
class Landing : public Corners<Vec> {
  using Real = Vec::Scalar;
  using Ints = IntsOf<Vec>;

 public:
  Landing(const Motion<Vec>& motion, const Domain<Real>& domain)
      : Corners<Vec>{SimdLinearTaps(clamp_to(motion.x, domain.x)),
                     SimdLinearTaps(clamp_to(motion.y, domain.y))},
        origin_(motion.origin) {
    require(motion.x, domain.x);
    require(motion.y, domain.y);
  }

  // Deactivates the lanes whose value is not in the interval.
  void require(const Vec& value, const Interval<Real>& interval) {
    const Vec excess = value - clamp_to(value, interval);
    is_active_ = if_nonpositive(max(excess, -excess), is_active_, 0);
  }

  // These two give `value` in the active lanes.
  [[nodiscard]] Vec select(const Vec& value, const Vec& otherwise = 0) const {
    return if_greater(is_active_, 0, value, otherwise);
  }
  [[nodiscard]] Ints select(const Ints& value, const Ints& otherwise) const {
    return if_greater(is_active_, 0, value, otherwise);
  }

  // y * width + x of the pixel at some offset from the first corner, clamped to the frame.
  [[nodiscard]] Ints clamped_place(int down, int across, const Frames& frames) const {
    const Ints row = min(max(this->y.cell + down, 0), frames.height - 1);
    return origin_ + row * frames.width + min(max(this->x.cell + across, 0), frames.width - 1);
  }

 private:
  static Vec clamp_to(const Vec& value, const Interval<Real>& interval) {
    return min(max(value, interval.low), interval.high);
  }

  Ints origin_;
  Vec is_active_ = 1;
};

// Calls visit(landing, index in the run) for whole vectors.
template <typename Real, typename Visit>
void for_each_landing(const CpuContext& context, const Run& run, const AnyMap<const Real>& flow,
                      const Domain<Real>& domain, const Visit& visit) {
  for_each_motion<Real>(context, run, flow, [domain, visit](const auto& motion, int64_t i) {
    visit(Landing(motion, domain), i);
  });
}

// Bounds the rows in which a run's corners lie.
template <typename Real>
Span corner_rows(const CpuContext& context, const Run& run, const AnyMap<const Real>& flow) {
  RunValues<Real, 1> v;
  run.load(context, flow, {1, 2}, v.all());
  return rows_reached(context, run, v[0], static_cast<int>(flow.size(2)));
}

}  // namespace encoding_ops::kernels::interpolation::cpu
