// Compiles a CPU loop once per instruction set and picks one at run time.
#pragma once

#include <type_traits>

#include "kernels/core/context.h"
#include "kernels/core/cpu/simd.h"

namespace encoding_ops::kernels {
namespace detail {

// `flatten` inlines the whole body here, where it is compiled for this function's target. That
// takes minutes per file under sanitizers, so those builds run the same vector widths in baseline
// instructions.
#ifdef __SANITIZE_ADDRESS__
#define ENCODING_COMPILED_WITH(...)
#else
#define ENCODING_COMPILED_WITH(...) [[__VA_ARGS__]]
#endif

template <typename Real, typename Body>
ENCODING_COMPILED_WITH(gnu::flatten)
void run_baseline(const Body& body) {
  body(std::type_identity<Simd<Real, 16 / sizeof(Real)>>{});
}

#ifdef __x86_64__
template <typename Real, typename Body>
ENCODING_COMPILED_WITH(gnu::flatten, gnu::target("avx2,fma,f16c"))
void run_avx2(const Body& body) {
  body(std::type_identity<Simd<Real, 32 / sizeof(Real)>>{});
}
#endif

#undef ENCODING_COMPILED_WITH

}  // namespace detail

// Calls body(std::type_identity<Simd<Real, N>>) with the widest N that this CPU supports. Call it
// inside parallel_for, not around it: code behind a function pointer is not inlined, so it would
// stay baseline code.
template <typename Real, typename Body>
void for_best_instruction_set([[maybe_unused]] const CpuContext& context, const Body& body) {
#if defined(__x86_64__) && !defined(ENCODING_OPS_NO_CPU_DISPATCH)
  // Every CPU with AVX2 and FMA also has F16C.
  if (!context.portable && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    detail::run_avx2<Real>(body);
    return;
  }
#endif
  detail::run_baseline<Real>(body);
}

}  // namespace encoding_ops::kernels
