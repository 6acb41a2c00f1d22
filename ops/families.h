// One function per file of operators. library.cpp calls them all.
#pragma once

#include "ops/core/torch_headers.h"

namespace encoding_ops::ops {

void define_syncbn(torch::Library& library);
void define_moments(torch::Library& library);
void define_encoding(torch::Library& library);
void define_rectify(torch::Library& library);
void define_correlation(torch::Library& library);
void define_sampling(torch::Library& library);
void define_channelnorm(torch::Library& library);
void define_pooling(torch::Library& library);
void define_boxes(torch::Library& library);
void define_projections(torch::Library& library);
void define_warping(torch::Library& library);
void define_separable(torch::Library& library);

}  // namespace encoding_ops::ops
