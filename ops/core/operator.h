// An operator is one struct:
//
//   struct Example {
//     static constexpr std::string_view kSchema = "example(Tensor input) -> Tensor";
//     template <typename Backend> static Tensor run(const Tensor& input);   CPU, CUDA and Meta
//     ...forward() and backward(), see autograd.h                           else backward raises
//     static Tensor autocast(const Tensor& input);                          else nothing is cast
//     static constexpr bool kDecomposes = true;                             see define()
//     static constexpr bool kDetaches = true;                               see define()
//     static Tensor with_fixed_shapes(const Tensor& input);                 see define()
//   };
//
// Its file registers every key when the library loads, and call<Example>(input) goes through them:
//
//   TORCH_LIBRARY_FRAGMENT(encoding, library) { define<Example>(library); }
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>

#include <string>
#include <string_view>
#include <utility>

#include "ops/core/autograd.h"
#include "ops/core/backend.h"

namespace encoding_ops::ops {

template <typename Op>
inline constexpr std::string_view kNameOf = Op::kSchema.substr(0, Op::kSchema.find('('));

// A kernel that explains that this build has no CUDA code.
torch::CppFunction missing_cuda_kernel();
// For lazily negated arguments. torch's own kernel fails on one that an operator writes to.
torch::CppFunction negation_kernel();

template <typename Op>
const c10::TypedOperatorHandle<SignatureOf<Op>>& handle() {
  static const auto kHandle =
      c10::Dispatcher::singleton()
          .findSchemaOrThrow(c10::str("encoding::", kNameOf<Op>).c_str(), "")
          .template typed<SignatureOf<Op>>();
  return kHandle;
}

template <typename Op, typename... Args>
decltype(auto) call(Args&&... args) {
  return handle<Op>().call(std::forward<Args>(args)...);
}

namespace detail {

// False under another torch, or if another copy of the library is loaded. The first call decides
// for every file, before any operator of this copy exists.
bool may_define_operators();

template <typename Op, typename Signature>
struct Autocasting;

template <typename Op, typename Result, typename... Args>
struct Autocasting<Op, Result(Args...)> {
  static Result kernel(Args... args) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    return Op::autocast(args...);
  }
};

template <typename Op, typename Signature = SignatureOf<Op>>
struct Detaching;

template <typename Op, typename Result, typename... Args>
struct Detaching<Op, Result(Args...)> {
  static Result kernel(Args... args) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    if constexpr (requires { &Op::with_fixed_shapes; }) {
      if ((is_traced(args) || ...)) return Op::with_fixed_shapes(args...);
    }
    return call<Op>(args...);
  }

  template <typename Value>
  static bool is_traced(const Value& value) {
    if constexpr (std::is_same_v<Value, Tensor>)
      return value.defined() && at::isTensorSubclassLike(value);
    return false;
  }
};

template <typename Op>
void define_one(torch::Library& library) {
  using c10::DispatchKey;
  const std::string name(kNameOf<Op>);
  const auto impl = [&](DispatchKey key, auto kernel) {
    library.impl(name.c_str(), torch::dispatch(key, std::move(kernel)));
  };

  library.def(std::string(Op::kSchema).c_str(), {at::Tag::pt2_compliant_tag});
  if constexpr (requires { &Op::with_fixed_shapes; }) {
    impl(DispatchKey::CompositeImplicitAutograd, &Op::with_fixed_shapes);
  } else {
    impl(DispatchKey::Meta, &Op::template run<Meta>);
  }
  impl(DispatchKey::CPU, &Op::template run<Cpu>);
#ifdef ENCODING_OPS_WITH_CUDA
  impl(DispatchKey::CUDA, &Op::template run<Cuda>);
#else
  impl(DispatchKey::CUDA, missing_cuda_kernel());
#endif
  impl(DispatchKey::Negative, negation_kernel());

  if constexpr (requires { typename Op::Saved; }) {
    const auto kernel = &Differentiable<Op>::kernel;
    impl(DispatchKey::Autograd, kernel);
    if constexpr (requires { Op::kDecomposes; })
      impl(DispatchKey::CompositeImplicitAutograd, kernel);
  } else if constexpr (requires { Op::kDetaches; }) {
    impl(DispatchKey::Autograd, &Detaching<Op>::kernel);
  } else {
    impl(DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback());
  }

  for (const DispatchKey key : {DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA}) {
    if constexpr (requires { &Op::autocast; }) {
      impl(key, &Autocasting<Op, SignatureOf<Op>>::kernel);
    } else {
      impl(key, torch::CppFunction::makeFallthrough());
    }
  }
}

}  // namespace detail

// kDecomposes is for an operator whose forward() only calls inner operators. Compilers then see
// those in every mode, also in inference mode, where the Autograd key is skipped.
//
// kDetaches is for one whose results have no gradient by nature. If their size depends on the data,
// no Meta kernel in C++ can give it, so compilers get with_fixed_shapes() instead: the same result
// from an operator of fixed shape and one of torch's own.
template <typename... Ops>
void define(torch::Library& library) {
  if (detail::may_define_operators()) (detail::define_one<Ops>(library), ...);
}

}  // namespace encoding_ops::ops
