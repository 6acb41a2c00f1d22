// The convolution of any shape, on any device. The kernels of sampling.h write a *chunk* of the
// columns, for some of the output's rows, and torch multiplies it. All is in the compute dtype.
#pragma once

#include <ATen/ops/bmm.h>

#include "ops/core/backend.h"
#include "ops/core/gradients.h"
#include "ops/deformable/convolution_problem.h"

namespace encoding_ops::ops::deformable {

// Some whole images, or some rows of one.
struct Chunk {
  int64_t first_image;
  int64_t images;
  int64_t first_row;
  int64_t rows;

  [[nodiscard]] Tensor images_of(const Tensor& tensor) const {
    return tensor.narrow(0, first_image, images);
  }
  // Of a tensor with the output's frame, which may be undefined.
  [[nodiscard]] Tensor part_of(const Tensor& tensor) const {
    if (!tensor.defined() || (images == tensor.size(0) && rows == tensor.size(2))) return tensor;
    return images_of(tensor).narrow(2, first_row, rows);
  }
};

template <typename Backend, typename Real>
class ChunkedGemm {
 public:
  explicit ChunkedGemm(const Convolution& convolution) : c_(convolution) {}

  void forward(const Tensor& output) const {
    const Tensor weight = weight_matrices();
    for_each_chunk([&](const Chunk& chunk) {
      const Tensor part = chunk.part_of(output).transpose(0, 1);
      const Tensor product = at::bmm(weight, columns(chunk).transpose(1, 2)).view(part.sizes());
      if (c_.bias.defined()) product.add_(c_.bias.view({-1, 1, 1, 1}));
      part.copy_(product);
    });
  }

  [[nodiscard]] ConvolutionGradients backward(const Tensor& grad_output,
                                              WantedGradients wanted) const {
    const Tensor weight = weight_matrices();
    ConvolutionGradients gradients{
        .input = wanted.input ? empty_gradient(map_, true).zero_() : Tensor(),
        .offset = gradient_like(c_.offset, wanted.offset),
        .weight = wanted.weight ? empty_gradient(weight, true).zero_() : Tensor(),
        .mask = gradient_like(c_.mask, wanted.mask)};
    for_each_chunk([&](const Chunk& chunk) {
      const Tensor gradient = chunk.part_of(grad_output)
                                  .transpose(0, 1)
                                  .to(kDtype<Real>)
                                  .reshape({c_.groups(), weight.size(1), -1});
      if (wanted.weight) gradients.weight.baddbmm_(gradient, columns(chunk));
      if (wanted.input || wanted.of_samples()) {
        use_up(as_sampled(at::bmm(gradient.transpose(1, 2), weight)), chunk, gradients);
      }
    });
    if (wanted.input) gradients.input = as_image(gradients.input, c_.input);
    if (wanted.weight) {
      gradients.weight =
          as_image(gradients.weight.view({-1, c_.points(), 1, c_.weight.size(1)}), c_.weight);
    }
    return gradients;
  }

 private:
  // A chunk stays in a CPU's cache. On a GPU it is worth its launches, and as large as the map,
  // whose sums the deterministic scatter clears for each chunk.
  [[nodiscard]] int64_t chunk_bytes() const {
    constexpr int64_t kMegabyte = 1 << 20;
    if (map_.is_cpu()) return std::max<int64_t>(4 * kMegabyte, 256 * pixel_bytes());
    return std::max<int64_t>(32 * kMegabyte, static_cast<int64_t>(map_.nbytes()));
  }

  // Of the columns and the product.
  [[nodiscard]] int64_t pixel_bytes() const {
    return (c_.points() * map_.size(2) * map_.size(3) + c_.weight.size(0)) * int64_t{sizeof(Real)};
  }

  template <typename Visit>
  void for_each_chunk(const Visit& visit) const {
    const int64_t images = c_.offset.size(0);
    const int64_t height = c_.offset.size(2);
    const int64_t fitting = std::max<int64_t>(chunk_bytes() / pixel_bytes() / c_.offset.size(3), 1);
    const int64_t image_step = std::max<int64_t>(fitting / height, 1);
    const int64_t row_step = kernels::ceil_div(height, kernels::ceil_div(height, fitting));
    for (int64_t image = 0; image < images; image += image_step) {
      for (int64_t row = 0; row < height; row += row_step) {
        visit(Chunk{image, std::min(image_step, images - image), row,
                    std::min(row_step, height - row)});
      }
    }
  }

  // (groups, outputs, K)
  [[nodiscard]] Tensor weight_matrices() const {
    return c_.weight.permute({0, 2, 3, 1})
        .to(kDtype<Real>)
        .reshape({c_.groups(), c_.weight.size(0) / c_.groups(), -1});
  }

  [[nodiscard]] ConvolutionSamples<Real> samples(const Chunk& chunk,
                                                 const ConvolutionGradients& gradients = {}) const {
    return c_.samples<Real>(chunk.first_row, chunk.part_of(c_.offset), chunk.part_of(c_.mask),
                            chunk.part_of(gradients.offset), chunk.part_of(gradients.mask));
  }

  // (groups, pixels, K)
  [[nodiscard]] Tensor columns(const Chunk& chunk) const {
    const int64_t pixels = chunk.images * chunk.rows * c_.offset.size(3);
    const Tensor rows = empty_rows({pixels, c_.points(), c_.heads(), map_.size(3)}, map_.options());
    const Backend backend(map_);
    gather(backend.context(), samples(chunk), view<const Real, 4>(chunk.images_of(map_)),
           data<Real>(rows));
    return without_padding(rows, c_.input.size(1) / c_.heads())
        .reshape({pixels, c_.points(), c_.groups(), -1})
        .permute({2, 0, 1, 3})
        .flatten(2);
  }

  // From that form back to the kernels' rows.
  [[nodiscard]] Tensor as_sampled(const Tensor& matrices) const {
    return as_rows(matrices.unflatten(2, {c_.points(), -1})
                       .permute({1, 2, 0, 3})
                       .reshape({matrices.size(1), c_.points(), c_.heads(), -1}),
                   kDtype<Real>);
  }

  void use_up(const Tensor& grad_rows, const Chunk& chunk,
              const ConvolutionGradients& gradients) const {
    const Backend backend(map_);
    const ConvolutionSamples<Real> located = samples(chunk, gradients);
    if (located.grad_offset || located.grad_mask) {
      sample_gradients(backend.context(), located, view<const Real, 4>(chunk.images_of(map_)),
                       data<const Real>(grad_rows));
    }
    if (gradients.input.defined()) {
      scatter(backend.context(), located, data<const Real>(grad_rows),
              view<Real, 4>(chunk.images_of(gradients.input)));
    }
  }

  const Convolution& c_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  Tensor map_ = as_map(c_.input, c_.heads(), kDtype<Real>);
};

}  // namespace encoding_ops::ops::deformable
