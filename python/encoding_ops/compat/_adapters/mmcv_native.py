"""``mmcv._ext``, but for the operators that have files of their own.

mmcv passes arguments by keyword and allocates the results. To add a function, write it with mmcv's
parameter names and list it in the table.
"""

import torch
from torch import Tensor

import encoding_ops
from encoding_ops import functional
from encoding_ops.compat._adapters.checks import fill


def get_compiler_version() -> str:
    return f"{encoding_ops.build_info()['compiler']} (encoding-ops)"


def get_compiling_cuda_version() -> str:
    return str(encoding_ops.build_info()["cuda"] or "not available")


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    return functional.nms(boxes, scores, float(iou_threshold), offset=float(offset))


@torch.no_grad()
def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """The indices that are kept, best first. ``dets`` gets their boxes and lowered scores."""
    settings = float(iou_threshold), float(sigma), float(min_score), int(method), float(offset)
    places, lowered = torch.ops.encoding._soft_nms(boxes, scores, *settings)
    kept: Tensor = places[places >= 0]
    # The rows after those are not read.
    rows = torch.cat([boxes.index_select(0, places.clamp(min=0)), lowered.unsqueeze(1)], 1)
    fill("softnms", dets=(dets, rows))
    return kept


@torch.no_grad()
def correlation_forward(input1: Tensor, input2: Tensor, output: Tensor, **sizes: int) -> None:
    volume = functional.correlation(input1, input2, *_pairs("correlation_forward", sizes))
    fill("correlation_forward", output=(output, volume))


@torch.no_grad()
def correlation_backward(
    grad_output: Tensor,
    input1: Tensor,
    input2: Tensor,
    grad_input1: Tensor,
    grad_input2: Tensor,
    **sizes: int,
) -> None:
    # Under autocast the two maps may differ in dtype.
    dtype = torch.promote_types(input1.dtype, input2.dtype)
    tensors = (tensor.to(dtype) for tensor in (grad_output, input1, input2))
    first, second = torch.ops.encoding._correlation_backward(
        *tensors, *_pairs("correlation_backward", sizes), [True, True]
    )
    fill(
        "correlation_backward", grad_input1=(grad_input1, first), grad_input2=(grad_input2, second)
    )


def _pairs(caller: str, sizes: dict[str, int]) -> list[list[int]]:
    """In the order of our operator's arguments."""
    stems = "k", "patch", "d", "pad", "dilation", "dilation_patch"
    names = [stem + axis for stem in stems for axis in "HW"]
    if sizes.keys() != set(names):
        raise TypeError(f"{caller}: expected the keywords {names}, got {list(sizes)}")
    return [[sizes[f"{stem}H"], sizes[f"{stem}W"]] for stem in stems]
