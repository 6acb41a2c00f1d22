// An operator is one struct:
//
//   struct Example {
//     static constexpr std::string_view kSchema = "example(Tensor input) -> Tensor";
//     template <typename Backend> static Tensor run(const Tensor& input);   CPU, CUDA and Meta
//     ...forward() and backward(), see autograd.h
//     using Backward = ExampleBackward;                         the operator that backward() calls
//     static constexpr auto kComposite = &composite::example;   see derivatives.h, for both
//     static constexpr size_t kLinearArguments = 1;
//     static constexpr VmapRule kVmap = fold_into_batch;        else torch loops over the samples
//     static Tensor autocast(const Tensor& input);              else nothing is cast
//     ...and the rarer members that define() describes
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
#include "ops/core/vmap.h"

namespace encoding_ops::ops {

// A kernel that explains that this build has no CUDA code.
torch::CppFunction missing_cuda_kernel();
// For lazily negated arguments. torch's own kernel fails on one that an operator writes to.
torch::CppFunction negation_kernel();

namespace detail {

// False under another torch, or if another copy of the library is loaded. The first call decides
// for every file, before any operator of this copy exists.
bool may_define_operators();

// Defines the operator of this schema's name and arguments in the composites' namespace.
void define_composite(std::string_view schema, size_t outputs,
                      const std::function<torch::CppFunction()>& make_kernel);

template <typename Op, typename Signature = SignatureOf<Op>>
struct Composing;

template <typename Op, typename Result, typename... Args>
struct Composing<Op, Result(Args...)> {
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher passes SymInt by value
  static auto kernel(Args... args) { return Op::kComposite(args...); }

  static void define() {
    using Outputs = decltype(kernel(std::declval<Args>()...));
    using Tuple = std::conditional_t<std::is_same_v<Outputs, Tensor>, std::tuple<Tensor>, Outputs>;
    define_composite(Op::kSchema, std::tuple_size_v<Tuple>,
                     [] { return torch::CppFunction(&kernel); });
  }
};

template <typename Op, typename Signature = SignatureOf<Op>>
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
    if constexpr (std::is_void_v<Result>) {  // it overwrites an argument, but not its tangent
      if (is_transformed(args...)) refuse_transform(kNameOf<Op>);
    }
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

// A backward operator takes its derivatives and its rule for vmap from `Forward`.
template <typename Op, typename Forward = Op>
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

  if constexpr (HasComposite<Op>) Composing<Op>::define();
  if constexpr (requires { typename Op::Saved; }) {
    const auto kernel = &Differentiable<Op>::kernel;
    impl(DispatchKey::Autograd, kernel);
    if constexpr (requires { Op::kDecomposes; })
      impl(DispatchKey::CompositeImplicitAutograd, kernel);
  } else if constexpr (HasComposite<Op>) {
    impl(DispatchKey::Autograd, composite_derivatives());
  } else if constexpr (!std::is_same_v<Op, Forward>) {
    impl(DispatchKey::Autograd,
         backward_derivatives(kNameOf<Forward>, linear_arguments<Forward>()));
  } else if constexpr (requires { Op::kDetaches; }) {
    impl(DispatchKey::Autograd, &Detaching<Op>::kernel);
  } else {
    impl(DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback());
  }

  if constexpr (requires { Forward::kVmap; }) {
    impl(DispatchKey::FuncTorchBatched, vmap_kernel(Forward::kVmap));
    if (Op::kSchema.find("Tensor[]") != std::string_view::npos)
      impl(DispatchKey::Batched, legacy_vmap_kernel(Forward::kVmap));
  } else if constexpr (requires { &Op::through_copy; }) {
    impl(DispatchKey::FuncTorchBatched, &Op::through_copy);
  }

  for (const DispatchKey key : {DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA}) {
    if constexpr (requires { &Op::autocast; }) {
      impl(key, &Autocasting<Op>::kernel);
    } else {
      impl(key, torch::CppFunction::makeFallthrough());
    }
  }
  if constexpr (requires { typename Op::Backward; }) define_one<typename Op::Backward, Op>(library);
}

}  // namespace detail

// kDecomposes is for an operator whose forward() only calls inner operators. Compilers then see
// those in every mode, also in inference mode, where the Autograd key is skipped.
//
// kDetaches is for one whose results have no gradient by nature. If their size depends on the data,
// no Meta kernel in C++ can give it, so compilers get with_fixed_shapes() instead: the same result
// from an operator of fixed shape and one of torch's own.
//
// through_copy() is what an in-place operator does under torch.func and in forward mode. Without
// it, the operator refuses them.
template <typename... Ops>
void define(torch::Library& library) {
  if (detail::may_define_operators()) (detail::define_one<Ops>(library), ...);
}

}  // namespace encoding_ops::ops
