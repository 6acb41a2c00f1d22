"""encode, scaled_l2 and aggregate as matrix products in plain torch, in their arguments' dtype.

In float32 they show how much rounding a problem must be allowed. In float64 they stand in for
encoding_references.py where its (B, N, K, D) residuals would not fit.
"""

import torch


def _to_16_bits(tensor):
    """Rounds the 24 significant bits of float32 to 16, by Veltkamp's splitting."""
    shifted = tensor * (2**8 + 1)
    return shifted - (shifted - tensor)


class _ProductOf16BitOperands(torch.autograd.Function):
    """What tensor cores compute from operands that are split into two bfloat16 halves."""

    @staticmethod
    def forward(context, left, right):
        left, right = _to_16_bits(left), _to_16_bits(right)
        context.save_for_backward(left, right)
        return left @ right

    @staticmethod
    def backward(context, incoming):
        left, right = context.saved_tensors
        incoming = _to_16_bits(incoming)
        return incoming @ right.mT, left.mT @ incoming


product_of_16_bit_operands = _ProductOf16BitOperands.apply


def _centred(x, codewords):
    centre = codewords.detach().mean(0)
    return x - centre, codewords - centre


def scaled_l2(x, codewords, scale, product=torch.bmm):
    """Adds the features up in a random order, so that each call rounds differently."""
    order = torch.randperm(x.shape[2], device=x.device)
    x, codewords = (tensor.index_select(-1, order) for tensor in _centred(x, codewords))
    inner = product(x, codewords.T.expand(len(x), -1, -1))
    return scale * (x.square().sum(2, keepdim=True) - 2 * inner + codewords.square().sum(1))


def aggregate(assignments, x, codewords, product=torch.bmm):
    x, codewords = _centred(x, codewords)
    return product(assignments.mT, x) - assignments.sum(1).unsqueeze(2) * codewords


def encode(x, codewords, scale, product=torch.bmm):
    positions = x.flatten(2).mT
    assignments = scaled_l2(positions, codewords, scale, product).softmax(2)
    return aggregate(assignments, positions, codewords, product)
