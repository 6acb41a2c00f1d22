// What launch planning needs to know of a GPU. Plain data, so that plans are tested without one.
#pragma once

namespace encoding_ops::kernels {

inline constexpr int kWarpSize = 32;

struct GpuLimits {
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;  // with opt-in
  bool cooperative_launch = false;
};

}  // namespace encoding_ops::kernels
