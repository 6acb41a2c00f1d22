"""encode, scaled_l2 and aggregate from stock torch operators, as batched matrix products.

No (B, N, K, D) tensor is formed and x is never copied. Each product is written so that the gradient
of x comes out in the layout of x.
"""

import torch
from torch import Tensor


def scaled_l2(x: Tensor, codewords: Tensor, scale: Tensor) -> Tensor:
    norms = x.square().sum(2, keepdim=True) + codewords.square().sum(1)
    return scale * torch.baddbmm(norms, x, codewords.T.expand(len(x), -1, -1), alpha=-2)


def aggregate(assignments: Tensor, x: Tensor, codewords: Tensor) -> Tensor:
    return torch.bmm(assignments.mT, x) - assignments.sum(1).unsqueeze(2) * codewords


def encode(x: Tensor, codewords: Tensor, scale: Tensor) -> Tensor:
    planes = x.flatten(2)
    if not planes.is_contiguous():
        return aggregate(scaled_l2(planes.mT, codewords, scale).softmax(2), planes.mT, codewords)
    norms = planes.square().sum(1, keepdim=True) + codewords.square().sum(1, keepdim=True)
    distances = torch.baddbmm(norms, codewords.expand(len(x), -1, -1), planes, alpha=-2)
    assignments = (scale.unsqueeze(1) * distances).softmax(1)
    return torch.bmm(planes, assignments.mT).mT - assignments.sum(2, keepdim=True) * codewords
