"""Functions of torch, as they were."""

# ruff: noqa: ANN401 (arguments are passed on as they come)

import argparse
import importlib.util
import threading
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import scatter_gather

from encoding_ops.compat._adapters.parallel import OnlyReplica

NUMPY_TYPE_MAP = {
    "float64": torch.DoubleTensor,
    "float32": torch.FloatTensor,
    "float16": torch.HalfTensor,
    "int64": torch.LongTensor,
    "int32": torch.IntTensor,
    "int16": torch.ShortTensor,
    "int8": torch.CharTensor,
    "uint8": torch.ByteTensor,
}

# torch has one list of safe globals for the whole process.
_loading = threading.RLock()


def load(*arguments: Any, **options: Any) -> Any:
    """Also takes the plain data that training scripts save beside their weights."""
    with _loading:
        # Leaving the block would take away what the program has allowed for itself.
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([x for x in _plain_data() if x not in allowed]):
            return torch.load(*arguments, **options)


def _plain_data() -> list[Any]:
    if importlib.util.find_spec("numpy") is None:
        return [argparse.Namespace]
    import numpy as np

    makers = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
    packages = "numpy.core", "numpy._core"  # before NumPy 2, and since
    # Only numbers and text: an array of objects could hold anything.
    dtypes = {type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"}
    named = [(make, f"{at}.multiarray.{make.__name__}") for make in makers for at in packages]  # type: ignore[union-attr]
    return [argparse.Namespace, np.dtype, np.ndarray, *dtypes, *named]


def model_urls(module: ModuleType) -> dict[str, str]:
    """The addresses of the first ImageNet weights of the models in a module of torchvision."""
    return {
        name.removesuffix("_Weights").lower(): weights.IMAGENET1K_V1.url
        for name, weights in vars(module).items()
        if hasattr(weights, "IMAGENET1K_V1")
    }


def gather(outputs: Any, *arguments: Any, **options: Any) -> Any:
    replicas = [tuple(outputs)] if isinstance(outputs, OnlyReplica) else outputs
    return scatter_gather.gather(replicas, *arguments, **options)


def index(tensor: Tensor, indices: Any, *arguments: Any, **options: Any) -> Any:
    if arguments or options:  # a newer method of this name, which takes two
        return tensor.index(indices, *arguments, **options)
    return tensor[indices]


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    return F.grid_sample(input, grid, mode, padding_mode, align_corners is None or align_corners)


def affine_grid(theta: Tensor, size: list[int], align_corners: bool | None = None) -> Tensor:
    return F.affine_grid(theta, size, align_corners is None or align_corners)


def _upsampling(
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> tuple[Any, Any, str, bool | None]:
    aligns = align_corners is None and mode.endswith("linear")
    return size, scale_factor, mode, True if aligns else align_corners


def upsample(input: Tensor, *arguments: Any, **options: Any) -> Tensor:
    upsampled: Tensor = F.interpolate(input, *_upsampling(*arguments, **options))
    return upsampled


def upsample_layer(*arguments: Any, **options: Any) -> nn.Upsample:
    return nn.Upsample(*_upsampling(*arguments, **options))
