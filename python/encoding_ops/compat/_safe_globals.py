"""What ``torch.load`` may take from an old checkpoint besides weights."""

import argparse
import importlib.util
import os
import pickle
import sys
import threading
from contextlib import ContextDecorator, ExitStack
from typing import Any

import torch

_HISTORY_MODULE = "mmengine.logging.history_buffer"


class _Allowance(ContextDecorator):
    """torch has one list of safe globals. Ours are on it while any thread loads under this."""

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
            wanted = _plain_data() + _training_logs(allowed)
            if missing := [item for item in wanted if item not in allowed]:
                self._allowed.enter_context(torch.serialization.safe_globals(missing))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._loads -= 1
            if self._loads == 0:
                self._allowed.close()


PLAIN_DATA_IS_SAFE = _Allowance()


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


def _training_logs(allowed: list[Any]) -> list[Any]:
    """mmengine's ``HistoryBuffer``, in a program that has imported it."""
    if (history := getattr(sys.modules.get(_HISTORY_MODULE), "HistoryBuffer", None)) is None:
        return []
    # It pickles four of its methods as calls of getattr. The real one would reach any code.
    return [history] if getattr in allowed else [history, (_statistic, "builtins.getattr")]


def _statistic(owner: object, name: str) -> object:
    is_history = owner is sys.modules[_HISTORY_MODULE].HistoryBuffer
    if not is_history or name not in ("min", "max", "mean", "current"):
        raise pickle.UnpicklingError(
            f"expected getattr only of a statistic of mmengine's HistoryBuffer, got {name!r}"
        )
    return getattr(owner, name)
