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
_PYTHON_TAG = "tag:yaml.org,2002:python/"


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


def mean(a: Any, *arguments: Any, **options: Any) -> Any:
    import numpy as np

    return np.mean(_without_tensors(a), *arguments, **options)


def median(a: Any, *arguments: Any, **options: Any) -> Any:
    import numpy as np

    return np.median(_without_tensors(a), *arguments, **options)


def _without_tensors(items: Any) -> Any:
    """NumPy used to take a list of scalar tensors as numbers, on a GPU and with gradients too."""
    if isinstance(items, list | tuple | deque) and any(isinstance(x, Tensor) for x in items):
        return [x.numpy(force=True) if isinstance(x, Tensor) else x for x in items]
    return items


def load_yaml(stream: Any, Loader: Any = None) -> Any:
    """Without the old default's tags for Python's objects, which ran any code that a file named."""
    import yaml

    def harmless(constructors: dict[Any, Any]) -> dict[Any, Any]:
        return {
            tag: constructor
            for tag, constructor in constructors.items()
            if not str(tag).startswith(_PYTHON_TAG) or tag == f"{_PYTHON_TAG}tuple"
        }

    # From the default loader, so that it has what the project has registered.
    class PlainData(yaml.FullLoader):
        yaml_constructors = harmless(yaml.FullLoader.yaml_constructors)
        yaml_multi_constructors = harmless(yaml.FullLoader.yaml_multi_constructors)

    return yaml.load(stream, Loader or PlainData)
