"""Functions of torch, as they were."""

# ruff: noqa: ANN401 (arguments are passed on as they come)

import argparse
import importlib.util
import os
import threading
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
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


class _Allowance:
    """torch has one list of safe globals. Ours are on it while any thread of the project loads."""

    def __init__(self) -> None:
        self._loads, self._allowed = 0, ExitStack()
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)  # another thread may have held it

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            self._loads += 1
            # Closing would take away what the program has allowed for itself.
            allowed = torch.serialization.get_safe_globals()
            if missing := [item for item in _plain_data() if item not in allowed]:
                self._allowed.enter_context(torch.serialization.safe_globals(missing))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._loads -= 1
            if self._loads == 0:
                self._allowed.close()


_PLAIN_DATA_IS_SAFE = _Allowance()


def load(*arguments: Any, **options: Any) -> Any:
    """Also takes the plain data that training scripts save beside their weights."""
    with _PLAIN_DATA_IS_SAFE:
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
