"""The import hook inside the test process, for as long as one test lasts."""

import sys
from contextlib import contextmanager
from importlib import import_module
from unittest import mock

import torch

from encoding_ops import compat
from encoding_ops.compat import _children, _hook
from support import evaluate


@contextmanager
def hook(folder=None, generation=None):
    """Installs the hook, with `folder` on the path. Yields a function that imports a module."""
    before, finder = set(sys.modules), _hook._Finder()
    with (
        mock.patch.object(_hook, "FINDER", finder),
        mock.patch.object(_children, "pass_on_the_hook"),
    ):
        compat.install(encoding_generation=generation)
        if folder:
            sys.path.insert(0, str(folder))
        try:
            yield import_module
        finally:
            sys.meta_path.remove(finder)
            of_folder = set()
            if folder:
                sys.path.remove(str(folder))
                of_folder = {path.stem for path in folder.iterdir()}
            for name in set(sys.modules) - before:
                if name.partition(".")[0] in of_folder or _hook._is_served(sys.modules[name]):
                    del sys.modules[name]


def randn(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device)


def assert_same_function(function, reference, *tensors, wanted=None):
    """Both must give one output, and the same gradients for the `wanted` indices, or for all."""
    arguments = {str(index): tensor for index, tensor in enumerate(tensors)}
    wanted = wanted and [str(index) for index in wanted]
    grad_output = torch.randn_like(reference(*tensors))
    got, expected = (
        evaluate(lambda f=f, **named: f(*named.values()), arguments, grad_output, wanted)
        for f in (function, reference)
    )
    torch.testing.assert_close(got, expected)
