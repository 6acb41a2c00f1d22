"""Functions of the standard library, NumPy and PyYAML, as they were.

Each imports its library when it is called, since we depend on none of them.
"""

# ruff: noqa: ANN401 (arguments are passed on as they come)

import inspect
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

LANCZOS = 1  # Pillow's number for the filter that was also called ANTIALIAS


class ArgSpec(NamedTuple):
    args: list[str]
    varargs: str | None
    keywords: str | None
    defaults: tuple[Any, ...] | None


def getargspec(func: Callable[..., object]) -> ArgSpec:
    """The original refused annotations and keyword-only arguments, which torch has gained since."""
    return ArgSpec(*inspect.getfullargspec(func)[:4])


def fromstring(string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> Any:
    import numpy as np

    if sep:
        return np.fromstring(string, dtype, count, sep=sep)
    data = string.encode() if isinstance(string, str) else string
    return np.frombuffer(data, dtype, count).copy()


def statistic(name: str, /, a: Any, *arguments: Any, **options: Any) -> Any:
    """NumPy used to take a list of scalar tensors as numbers, on a GPU and with gradients too."""
    import numpy as np

    if isinstance(a, list | tuple | deque) and any(isinstance(item, Tensor) for item in a):
        a = [item.numpy(force=True) if isinstance(item, Tensor) else item for item in a]
    return getattr(np, name)(a, *arguments, **options)


def load_yaml(stream: Any, Loader: Any = None) -> Any:
    """The old default ran any code that a file named. This one adds only tuples to plain data."""
    import yaml

    class PlainData(yaml.SafeLoader):
        pass

    PlainData.add_constructor(
        "tag:yaml.org,2002:python/tuple",
        lambda loader, node: tuple(loader.construct_sequence(node)),  # type: ignore[arg-type]
    )
    return yaml.load(stream, Loader or PlainData)
