"""The sigmoid focal loss of ``mmcv._ext``, from stock operators.

With z the logit of the right answer, an element's loss is ``-factor * σ(-z)^gamma * log σ(z)``.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from encoding_ops.compat._adapters.checks import check_shape, fill


@torch.no_grad()
def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    caller = "sigmoid_focal_loss_forward"
    _, z, factors = _terms(caller, input, target, weight, alpha)
    fill(caller, output=(output, -factors * torch.sigmoid(-z).pow(gamma) * F.logsigmoid(z)))


@torch.no_grad()
def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    caller = "sigmoid_focal_loss_backward"
    is_target, z, factors = _terms(caller, input, target, weight, alpha)
    miss = torch.sigmoid(-z)
    by_z = factors * miss.pow(gamma) * (gamma * torch.sigmoid(z) * F.logsigmoid(z) - miss)
    fill(caller, grad_input=(grad_input, by_z.where(is_target, -by_z)))


def _terms(
    caller: str, input: Tensor, target: Tensor, weight: Tensor, alpha: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Whether each element is its row's class, its z, and its factor."""
    check_shape(caller, "input", input, [-1, -1])
    check_shape(caller, "target", target, [len(input)])
    if not input.is_floating_point() or target.is_floating_point():
        raise RuntimeError(
            f"{caller}: expected a floating input and an integer target, "
            f"got {input.dtype} and {target.dtype}"
        )
    logits = input.to(torch.promote_types(input.dtype, torch.float32))
    is_target = target[:, None] == torch.arange(input.size(1), device=input.device)
    factors = torch.where(is_target, logits.new_full((), alpha), logits.new_full((), 1 - alpha))
    if weight.numel():
        check_shape(caller, "weight", weight, [input.size(1)])
        # A row takes the weight of its class. The background has none, and takes 1.
        is_class = (target >= 0) & (target < len(weight))
        factors *= weight[target.where(is_class, 0)].where(is_class, 1)[:, None]
    return is_target, logits.where(is_target, -logits), factors
