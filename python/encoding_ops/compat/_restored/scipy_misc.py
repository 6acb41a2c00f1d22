"""The image functions of ``scipy.misc``, which were thin wrappers of Pillow.

All but ``imread`` stretch an array that is not uint8 over the range from 0 to 255.
"""

# ruff: noqa: ANN401 (neither NumPy nor Pillow is imported until it is needed)

import importlib
import numbers
from typing import Any

__all__ = ["bytescale", "imread", "imresize", "imsave", "toimage"]

_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "cubic": 3}


def imread(name: Any, flatten: bool = False, mode: str | None = None) -> Any:
    import numpy as np
    from PIL import Image

    with Image.open(name) as file:
        if mode is None and file.mode == "P":
            mode = "RGBA" if "transparency" in file.info else "RGB"
        image = file.convert(mode or file.mode)
    if flatten or image.mode == "1":
        image = image.convert("F" if flatten else "L")
    return np.array(image)


def imsave(name: Any, arr: Any, format: str | None = None) -> None:
    toimage(arr, channel_axis=2).save(name, format)


def imresize(arr: Any, size: Any, interp: str = "bilinear", mode: str | None = None) -> Any:
    """``size`` is (height, width), a fraction, or an integer percentage."""
    import numpy as np

    image = toimage(arr, mode=mode)
    if isinstance(size, numbers.Real):
        factor = float(size) / 100 if isinstance(size, numbers.Integral) else float(size)
        size = image.height * factor, image.width * factor
    return np.array(image.resize((int(size[1]), int(size[0])), _FILTERS[interp]))


def bytescale(
    data: Any, cmin: Any = None, cmax: Any = None, high: float = 255, low: float = 0
) -> Any:
    if data.dtype == "uint8":
        return data
    cmin, cmax = data.min() if cmin is None else cmin, data.max() if cmax is None else cmax
    if cmax < cmin or not 0 <= low <= high <= 255:
        raise ValueError(
            "bytescale: expected cmin <= cmax and 0 <= low <= high <= 255, got "
            f"cmin={cmin}, cmax={cmax}, low={low}, high={high}"
        )
    scale = (high - low) / (float(cmax) - float(cmin) or 1)
    scaled = (data - float(cmin)) * scale + low
    return (scaled.clip(low, high) + 0.5).astype("uint8")


def toimage(
    arr: Any,
    high: float = 255,
    low: float = 0,
    cmin: Any = None,
    cmax: Any = None,
    *,
    mode: str | None = None,
    channel_axis: int | None = None,
) -> Any:
    import numpy as np
    from PIL import Image

    data = np.asarray(arr)
    if data.ndim == 2 and mode == "F":
        return Image.fromarray(data.astype("float32"))
    if data.ndim == 3:
        if channel_axis is None:  # the first of 3, or else of 4
            channel_axis = next((data.shape.index(n) for n in (3, 4) if n in data.shape), 2)
        data = np.moveaxis(data, channel_axis, 2)
    own_mode = {(): "L", (3,): "RGB", (4,): "RGBA"}.get(data.shape[2:]) if data.ndim > 1 else None
    if own_mode is None or mode not in (None, own_mode):
        raise ValueError(
            "toimage: expected a matrix in mode L or F, or 3 or 4 channels in mode RGB or RGBA, "
            f"got shape {np.shape(arr)} and mode {mode!r}"
        )
    return Image.fromarray(bytescale(data, cmin, cmax, high, low))


def __getattr__(name: str) -> Any:
    """Whatever else the installed SciPy still has there."""
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(importlib.import_module("scipy.misc"), name)
