"""What Python and its libraries have removed or changed, and the project's own files get back.

To restore one more thing, add a row here, an example to ``test_compat_restored.py`` and a line to
``docs/migration.md``.
"""

import collections.abc
import importlib.util
import math
import sys
import time
from functools import partial
from types import ModuleType

import torch
import torch.nn.functional as F
from torch.utils.data.dataloader import _BaseDataLoaderIter

from encoding_ops.compat._restored import (
    idioms,
    libraries,
    pytorch,
    sampling,
    scipy_misc,
    torch_six,
)
from encoding_ops.compat._restored.rows import (
    Changed,
    Default,
    Derived,
    Idiom,
    Method,
    Module,
    Name,
    Removed,
    Row,
)

_ABSTRACT = "Callable Container Hashable Iterable Iterator Mapping MutableMapping Sequence Sized"
_F = "torch.nn.functional"

TABLE: list[Row] = [
    *(Removed(f"collections.{name}", getattr(collections.abc, name)) for name in _ABSTRACT.split()),
    Removed("inspect.getargspec", libraries.getargspec),
    Removed("time.clock", time.process_time),
    *(Removed(f"numpy.{kind.__name__}", kind) for kind in (bool, int, float, complex, object, str)),
    Removed("numpy.Inf", math.inf),
    Removed("numpy.NaN", math.nan),
    Changed("numpy.fromstring", libraries.fromstring),
    Changed("numpy.mean", libraries.mean),
    Changed("numpy.median", libraries.median),
    Idiom("int(array)", idioms.rewrite_conversion),
    Module("scipy.misc", scipy_misc),
    Removed("scipy.ndimage.imread", scipy_misc.imread),
    Removed("PIL.Image.ANTIALIAS", libraries.LANCZOS),
    Changed("yaml.load", libraries.load_yaml),
    Idiom("image, contours, hierarchy = findContours()", idioms.rewrite_find_contours),
    Module("torch._six", torch_six),
    Removed("torch.utils.data.dataloader.numpy_type_map", pytorch.NUMPY_TYPE_MAP),
    Derived("torchvision.models.resnet.model_urls", pytorch.model_urls),
    Removed("torchvision.ops.misc._NewEmptyTensorOp", pytorch.NewEmptyTensorOp),
    Changed("torch.load", pytorch.load),
    Changed("torch.nn.parallel.scatter_gather.gather", pytorch.gather),
    Method("torch.Tensor.index", torch.Tensor, pytorch.index),
    Method("iter(loader).next", _BaseDataLoaderIter, next),
    Idiom("loss.data[0]", idioms.rewrite_first_of_data),
    Idiom("x.data.resize_()", idioms.rewrite_reshaping_of_data, before=(1, 1)),
    Idiom("cuda_scalar / cpu_tensor", idioms.rewrite_division, before=(1, 3)),
    Default(f"{_F}.grid_sample", sampling.grid_sample, F.grid_sample, 4, before=(1, 3)),
    Default(f"{_F}.affine_grid", sampling.affine_grid, F.affine_grid, 2, before=(1, 3)),
    Default(f"{_F}.upsample", sampling.upsample, F.upsample, 4, only_linear=True, before=(0, 4)),
    Default("torch.nn.Upsample", sampling.Upsample, torch.nn.Upsample, before=(0, 4)),
]

_NAMES = {row.key: row for row in TABLE if isinstance(row, Name)}
_METHODS = {row.name: row for row in TABLE if isinstance(row, Method)}


def attribute(owner: object, name: str) -> object:
    """``owner.name``, as the old code meant it."""
    if isinstance(owner, ModuleType):
        if row := _NAMES.get(f"{owner.__name__}.{name}"):
            return row.of(owner)
    elif (method := _METHODS.get(name)) and isinstance(owner, method.kind):
        return partial(method.function, owner)
    return getattr(owner, name)


def imported(module: str, name: str) -> object:
    """``from module import name``."""
    return attribute(importlib.import_module(module), name)


def is_only_a_sibling(name: str, package: str | None) -> bool:
    """Whether ``import name`` can only mean the module beside the one that asks."""
    return bool(package) and name not in sys.modules and importlib.util.find_spec(name) is None
