"""The ``softsplat`` module of Softmax Splatting, in each of its interfaces."""

import torch
from torch import Tensor, nn

from encoding_ops import functional
from encoding_ops.compat._adapters.checks import check_shape

_EPS = 1e-7
_OLD_MODES = {"summation": "sum", "average": "avg", "linear": "linear", "softmax": "soft"}
_GUARDS = ("addeps", "zeroeps", "clipeps")


def softsplat(tenIn: Tensor, tenFlow: Tensor, tenMetric: Tensor | None, strMode: str) -> Tensor:
    """The mode may end in the way that its division avoids zero, as in "soft-clipeps"."""
    mode, dash, guard = strMode.partition("-")
    if mode not in _OLD_MODES.values() or (dash and guard not in _GUARDS):
        raise ValueError(
            "softsplat: expected strMode to be sum, avg, linear or soft, which -addeps, -zeroeps "
            f"or -clipeps may follow, got {strMode!r}"
        )
    return _splat("softsplat", tenIn, tenFlow, tenMetric, mode, guard or "addeps")


class softsplat_func:
    """The autograd function that sums. Some projects call it and divide for themselves."""

    @staticmethod
    def apply(tenIn: Tensor, tenFlow: Tensor) -> Tensor:
        return _splat("softsplat_func", tenIn, tenFlow, None, "sum", "zeroeps")


def FunctionSoftsplat(
    tenInput: Tensor, tenFlow: Tensor, tenMetric: Tensor | None, strType: str
) -> Tensor:
    return _old_splat(tenInput, tenFlow, tenMetric, strType, "zeroeps")


class ModuleSoftsplat(nn.Module):
    _GUARD = "zeroeps"

    def __init__(self, strType: str) -> None:
        super().__init__()
        self.strType = strType

    def forward(self, tenInput: Tensor, tenFlow: Tensor, tenMetric: Tensor | None) -> Tensor:
        return _old_splat(tenInput, tenFlow, tenMetric, self.strType, self._GUARD)


class AddingEpsilon:
    """The older interface as it was until October 2020, when it added 1e-7 to the divisor."""

    @staticmethod
    def FunctionSoftsplat(
        tenInput: Tensor, tenFlow: Tensor, tenMetric: Tensor | None, strType: str
    ) -> Tensor:
        return _old_splat(tenInput, tenFlow, tenMetric, strType, "addeps")

    class ModuleSoftsplat(ModuleSoftsplat):
        _GUARD = "addeps"


def _old_splat(input: Tensor, flow: Tensor, metric: Tensor | None, kind: str, guard: str) -> Tensor:
    if kind not in _OLD_MODES:
        raise ValueError(
            f"FunctionSoftsplat: expected strType to be one of {', '.join(_OLD_MODES)}, "
            f"got {kind!r}"
        )
    # This interface ignores a metric that the mode does not use.
    metric = metric if kind in ("linear", "softmax") else None
    return _splat("FunctionSoftsplat", input, flow, metric, _OLD_MODES[kind], guard)


def _splat(
    caller: str, input: Tensor, flow: Tensor, metric: Tensor | None, mode: str, guard: str
) -> Tensor:
    is_weighted = mode in ("linear", "soft")
    if is_weighted != (metric is not None):
        expected, got = ("a tensor", "None") if is_weighted else ("None", "a tensor")
        raise ValueError(f"{caller}: expected tenMetric to be {expected} in this mode, got {got}")
    if not input.is_floating_point():
        raise RuntimeError(f"{caller}: expected a floating input, got {input.dtype}")
    wide = torch.promote_types(input.dtype, torch.float32)
    if torch.is_autocast_enabled(input.device.type):  # the original then returns float32
        input = input.to(wide)
    if mode == "sum" or guard == "zeroeps":
        return functional.softsplat(input, flow, metric, mode).contiguous()

    # The operator's own division has no epsilon, which matters wherever the weights are tiny.
    check_shape(caller, "input", input, [-1, -1, -1, -1])
    shape = [input.size(0), 1, *input.shape[2:]]
    if metric is None:
        weights = input.new_ones(shape, dtype=wide)
    else:
        check_shape(caller, "tenMetric", metric, shape)
        weights = metric.to(wide).exp() if mode == "soft" else metric.to(wide)
    sums = functional.softsplat(torch.cat([input * weights, weights], 1), flow)
    sums, totals = sums[:, :-1], sums[:, -1:]
    divisors = totals + _EPS if guard == "addeps" else totals.clamp(min=_EPS)
    return (sums / divisors).to(input.dtype).contiguous()
