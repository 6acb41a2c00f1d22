"""Functions of torch, as they were."""

# ruff: noqa: ANN401 (arguments are passed on as they come)

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import scatter_gather

from encoding_ops.compat._adapters.parallel import OnlyReplica
from encoding_ops.compat._safe_globals import PLAIN_DATA_IS_SAFE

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


def load(*arguments: Any, **options: Any) -> Any:
    """Also takes the plain data that training scripts save beside their weights."""
    with PLAIN_DATA_IS_SAFE:
        return torch.load(*arguments, **options)


def model_urls(module: ModuleType) -> dict[str, str]:
    """The addresses of the first ImageNet weights of the models in a module of torchvision."""
    return {
        name.removesuffix("_Weights").lower(): weights.IMAGENET1K_V1.url
        for name, weights in vars(module).items()
        if hasattr(weights, "IMAGENET1K_V1")
    }


class NewEmptyTensorOp:
    """DETR and its descendants import it, because they read torchvision 0.26 as version 0.2."""

    @staticmethod
    def apply(empty: Tensor, shape: list[int]) -> Tensor:
        return empty.reshape(shape)


def gather(outputs: Any, *arguments: Any, **options: Any) -> Any:
    replicas = [tuple(outputs)] if isinstance(outputs, OnlyReplica) else outputs
    return scatter_gather.gather(replicas, *arguments, **options)


def index(tensor: Tensor, indices: Any, *arguments: Any, **options: Any) -> Any:
    if arguments or options:  # a newer method of this name, which takes two
        return tensor.index(indices, *arguments, **options)
    return tensor[indices]
