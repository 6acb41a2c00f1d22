"""Each row of the table of restored things, and what the rewriter must leave alone."""

import linecache
import pickle
import re
import sys
import traceback
from textwrap import dedent
from types import ModuleType

import pytest
import torch

from encoding_ops.compat._restored import TABLE
from encoding_ops.compat._rewriter import compile_restored
from support import ROOT, needs_torchscript, saved_and_loaded

PRELUDE = "import numpy as np, pytest, torch, torch.nn.functional as F\n"
ROWS = {row.key: row for row in TABLE}

# Old code that asserts what it used to get. Each fails when it is not rewritten.
EXAMPLES = {
    **{
        key: f"""
            import collections.abc
            from collections import OrderedDict, {row.name} as kind
            assert kind is collections.{row.name} is collections.abc.{row.name}
        """
        for key, row in ROWS.items()
        if row.owner == "collections"
    },
    **{
        f"numpy.{name}": f"assert np.{name} is {name}"
        for name in ("int", "float", "complex", "object", "str")
    },
    "numpy.bool": """
        import types
        np = types.ModuleType("numpy")  # from 1.24 to 1.26
        assert np.bool is bool
    """,
    "torchvision.ops.misc._NewEmptyTensorOp": """
        from torchvision.ops.misc import _NewEmptyTensorOp
        resized = _NewEmptyTensorOp.apply(torch.ones(0, 2, requires_grad=True), [0, 5])
        assert resized.shape == (0, 5) and resized.requires_grad
    """,
    "numpy.Inf": "assert np.Inf == np.inf",
    "numpy.NaN": "assert np.isnan(np.NaN)",
    "inspect.getargspec": """
        import inspect
        def f(a, b: int = 2, *rest, c=3, **more): ...
        assert inspect.getargspec(f) == (["a", "b"], "rest", "more", (2,))
        assert inspect.getargspec(f).keywords == "more"
    """,
    "time.clock": """
        import time
        assert time.process_time() <= time.clock() <= time.process_time()
    """,
    "numpy.fromstring": """
        array = np.fromstring(b"ab", dtype=np.uint8)
        array += 1
        assert array.tolist() == [98, 99]
        assert np.fromstring("1 2", sep=" ").tolist() == [1, 2]
    """,
    **{
        f"numpy.{name}": f"""
            from collections import deque
            losses = torch.tensor([1.0, 2, 6], device=DEVICE, requires_grad=True)
            assert np.{name}(deque(losses)) == np.{name}([[1, 2, 6]], axis=1) == {value}
            assert np.{name} is getattr(np, "{name}")
        """
        for name, value in [("mean", 3), ("median", 2)]
    },
    "int(array)": """
        assert int(np.array([3])) == float(np.array([[3.0]])) == int("11", 2) == int(*[3.5])
        with pytest.raises(TypeError):
            int(np.array([3, 4]))
    """,
    "scipy.misc": """
        import scipy.misc, scipy.misc as misc
        from scipy import misc as same
        from scipy.misc import *
        from scipy.misc import imsave as save

        picture = np.arange(36, dtype=np.uint8).reshape(3, 4, 3)
        save("a.png", picture)
        assert (scipy.misc.imread("a.png") == picture).all() and misc is same
        assert imread("a.png", flatten=True).dtype == np.float32
        assert imread("a.png", mode="L").shape == (3, 4)
        save("a.png", np.array([[-1.0, 0, 3]]))
        assert imread("a.png").tolist() == [[0, 64, 255]]
        assert np.array(toimage(np.array([[0.5, 2]]), cmin=0, cmax=1)).tolist() == [[128, 255]]
        assert toimage(np.zeros((3, 5, 6))).size == (6, 5)
        grey = picture[..., 0]
        assert [imresize(grey, size).shape for size in [(5, 2), 2.0, 200]] == [(5, 2), *[(6, 8)] * 2]
        assert imresize(np.array([[0.25, 0.5]]), (1, 4), "nearest", "F").tolist() == [[.25, .25, .5, .5]]
        with pytest.raises(ValueError, match=r"got shape .5, 5, 2."):
            toimage(np.zeros((5, 5, 2)))
    """,  # noqa: E501
    "scipy.ndimage.imread": """
        from PIL import Image
        from scipy.ndimage import imread, zoom
        Image.new("RGB", (2, 1), "red").convert("P").save("a.png")
        assert imread("a.png").tolist() == [[[255, 0, 0]] * 2]
    """,
    "PIL.Image.ANTIALIAS": """
        from PIL import Image
        assert Image.ANTIALIAS == Image.Resampling.LANCZOS
    """,
    "yaml.load": """
        import yaml
        assert yaml.load("a: !!python/tuple [1, [2]]") == {"a": (1, [2])}
        assert yaml.load("1", Loader=yaml.BaseLoader) == "1"
        with pytest.raises(yaml.constructor.ConstructorError):
            yaml.load("!!python/object/apply:os.getcwd []")
        with pytest.raises(yaml.constructor.ConstructorError):
            yaml.safe_load("!!python/tuple [1]")
    """,
    "image, contours, hierarchy = findContours()": """
        cv2 = pytest.importorskip("cv2")
        mask = np.pad(np.ones((2, 2), np.uint8), 1)
        image, contours, hierarchy = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        same, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        assert image is mask and (contours[0] == same[0]).all() and hierarchy.shape == (1, 1, 4)
    """,
    "torch._six": """
        import torch._six
        from torch._six import int_classes, string_classes
        assert isinstance(1, int_classes) and isinstance("", string_classes)
        assert isinstance({}, torch._six.container_abcs.Mapping)
    """,
    "torch.utils.data.dataloader.numpy_type_map": """
        from torch.utils.data.dataloader import default_collate, numpy_type_map
        for name, make in numpy_type_map.items():
            assert make([1]).numpy().dtype.name == name
    """,
    "torchvision.models.resnet.model_urls": """
        from torchvision.models.resnet import ResNet50_Weights, model_urls
        assert model_urls["resnet50"] == ResNet50_Weights.IMAGENET1K_V1.url
    """,
    "torch.load": """
        import argparse, fractions, pickle, zipfile
        saved = {"best": np.float64(0.5), "counts": np.arange(2), "args": argparse.Namespace(a=1)}
        torch.save(saved, "b.pt")
        with zipfile.ZipFile("b.pt") as new, zipfile.ZipFile("a.pt", "w") as old:
            for name in new.namelist():
                old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))
        with torch.serialization.safe_globals([np.dtype]):
            before = set(torch.serialization.get_safe_globals())
            assert str(torch.load("a.pt")) == str(saved)
            assert set(torch.serialization.get_safe_globals()) == before
        for unsafe in (fractions.Fraction(1), np.array([None])):
            torch.save(unsafe, "a.pt")
            with pytest.raises(pickle.UnpicklingError):
                torch.load("a.pt")
    """,
    "torch.nn.parallel.scatter_gather.gather": """
        from torch.nn.parallel.scatter_gather import gather
        from encoding_ops.compat._adapters.parallel import OnlyReplica
        assert gather(OnlyReplica([None, None]), 0) == gather([(None, None)], 0) == (None, None)
    """,
    "torch.Tensor.index": """
        assert torch.tensor([5, 6, 7]).index((torch.tensor([2, 0]),)).tolist() == [7, 5]
        assert [5, 6].index(6) == "ab".index("b") == 1
    """,
    "iter(loader).next": """
        assert iter(torch.utils.data.DataLoader([7])).next().tolist() == [7]
    """,
    "loss.data[0]": """
        assert repr(torch.tensor(1.5).data[0]) == "1.5"
        x = torch.ones(2, 2)
        x.data[0] = 3
        assert x.data[0].tolist() == [3, 3]
    """,
    "x.data.resize_()": """
        x = torch.zeros(1, device=DEVICE)
        x.data.resize_(2, 1).copy_(torch.tensor([[3], [4]]))
        assert x.tolist() == [[3], [4]]
        x.data.squeeze_()
        assert x.tolist() == [3, 4]
    """,
    "cuda_scalar / cpu_tensor": """
        six, two = torch.tensor(6.0, device=DEVICE), torch.Tensor([2])
        assert (six / two).tolist() == [3] and (two * 6 / six).tolist() == [2]
        assert len("abc") / len("ab") == 1.5
    """,
    "torch.nn.functional.grid_sample": """
        x = torch.rand(1, 1, 2, 2)
        corners = torch.tensor([[[[-1.0, -1], [1, -1]], [[-1, 1], [1, 1]]]])
        sample = F.grid_sample
        assert F.grid_sample(x, corners).equal(x) and sample(x, corners).equal(x)
        assert F.grid_sample(*[x, corners]).equal(x)
        for explicit in (
            F.grid_sample(x, corners, align_corners=False),
            F.grid_sample(x, corners, "bilinear", "zeros", False),
            F.grid_sample(x, corners, **{"align_corners": False}),
        ):
            assert explicit.equal(x / 4)
    """,
    "torch.nn.functional.affine_grid": """
        from torch.nn.functional import affine_grid
        for make in (affine_grid, F.affine_grid):
            assert make(torch.eye(2, 3)[None], torch.Size([1, 1, 2, 2])).abs().eq(1).all()
    """,
    **{
        key: f"""
            x = torch.tensor([[[[0.0, 3]]]])
            assert {call.format("mode='bilinear'")}.flatten()[:4].tolist() == [0, 1, 2, 3]
            assert {call.format("")}.flatten()[:4].tolist() == [0, 0, 3, 3]
            assert {call.format("mode='bilinear', align_corners=False")}.flatten()[1] == 0.75
        """
        for key, call in [
            ("torch.nn.functional.upsample", "F.upsample(x, scale_factor=2, {})"),
            ("torch.nn.Upsample", "torch.nn.Upsample(scale_factor=2, {})(x)"),
        ]
    },
}


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Runs code as a file of a project that was written for this torch."""
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "old.py"

    def run(code, written_for=(0, 3), device="cpu", restored=True):
        path.write_text(dedent(code), encoding="utf-8")
        linecache.cache.pop(str(path), None)
        module = ModuleType("old")
        vars(module).update(DEVICE=device, __file__=str(path))
        monkeypatch.setitem(sys.modules, "old", module)
        if restored:
            exec(compile_restored(path.read_bytes(), str(path), written_for), vars(module))
        else:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        return module

    return run


@pytest.mark.parametrize("key", ROWS)
def test_a_row_restores_the_old_meaning(execute, key, device):
    execute(PRELUDE + dedent(EXAMPLES[key]), device=device)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("key", ROWS)
def test_other_code_sees_no_change(execute, key, device):
    if key.startswith("cuda") and device == "cpu":
        pytest.skip("this idiom fails only on a GPU")
    code = PRELUDE + dedent(EXAMPLES[key])
    execute(code, device=device)
    with pytest.raises(Exception):  # noqa: B017, PT011 (each in its own way)
        execute(code, device=device, restored=False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("key", [key for key, row in ROWS.items() if row.before and "/" not in key])
def test_a_silent_change_needs_a_known_and_old_torch(execute, key):
    code = PRELUDE + dedent(EXAMPLES[key])
    major, minor = ROWS[key].before
    execute(code, (major, minor - 1))
    for written_for in (None, (major, minor)):
        with pytest.raises((AssertionError, RuntimeError)):
            execute(code, written_for)


def test_every_row_is_documented():
    words = set(re.findall(r"\w+", (ROOT / "docs/migration.md").read_text()))
    assert {key for key in ROWS if not words >= set(re.findall(r"\w+", key))} == set()


def test_async_is_a_keyword_argument_again(execute):
    old = execute("""
        def move(**options): return options
        moved = [move(async=True), move(é=1, async = False)], "async=True"  # async=
        async def coroutine(): ...
    """)
    assert old.moved == ([{"non_blocking": True}, {"é": 1, "non_blocking": False}], "async=True")


@pytest.mark.parametrize("code", ["x = 1\nprint 'Python 2'", "x = 1\ny = (", "x = 1\n  y = 2"])
def test_a_syntax_error_names_its_file_and_line(execute, code):
    with pytest.raises(SyntaxError) as caught:
        execute(code)
    assert (caught.value.filename[-6:], caught.value.lineno) == ("old.py", 2)


def test_a_traceback_has_the_files_lines(execute):
    code = """\
        '''A docstring, with an invalid escape: \\d'''
        from __future__ import division
        from collections import (Iterable,
                                 OrderedDict)
        import numpy as np
        def fail():
            return (np.int(1) +
                    np.int("one"))
        fail()
    """
    with pytest.raises(ValueError, match="one") as caught:
        execute(code)
    frames = traceback.extract_tb(caught.tb)[-2:]
    assert [(frame.lineno, frame.line) for frame in frames] == [
        (9, "fail()"),
        (8, 'np.int("one"))'),
    ]


def test_namesakes_keep_their_meaning(execute):
    old = execute("""
        '''Its docstring.'''
        import json, types
        import numpy as np
        import torch.nn.functional as F
        from os import *

        def own(np, F):
            np.int = "set"
            match "set":
                case np.int:
                    return np.int, np.mean([]), F.grid_sample("x", "grid"), json.loads("1")

        fake = types.SimpleNamespace(mean=len, grid_sample=lambda x, grid: grid)
        results = own(fake, fake)
    """)
    assert (old.results, old.__doc__) == (("set", 0, "grid", 1), "Its docstring.")


def test_names_that_another_module_passes_on_are_restored(execute, monkeypatch):
    monkeypatch.setitem(sys.modules, "common", execute(PRELUDE))
    assert execute("from common import *\nkind = np.int").kind is int
    assert execute("from common import np as numpy\nkind = numpy.int").kind is int


def test_a_file_for_numba_gets_no_calls_that_it_cannot_compile(execute):
    old = execute("""
        import numpy as np
        if False: from numba import njit
        def kernel(x): return int(np.mean(x) / x.data[0])
        kind = np.int
    """)
    assert old.kind is int
    assert old.kernel.__code__.co_names == ("int", "np", "mean", "data")


def test_a_project_may_patch_and_wrap_the_functions_itself(execute, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "grid_sample", torch.nn.functional.grid_sample)
    old = execute("""
        import functools, torch, torch.nn.functional as F
        from torch.nn.functional import grid_sample

        arguments = torch.ones(1, 1, 2, 2), torch.ones(1, 1, 1, 2)
        grid_sample = functools.partial(grid_sample, align_corners=False)
        results = [grid_sample(*arguments).item()]
        inner = F.grid_sample
        F.grid_sample = lambda x, grid: 2 * inner(x, grid)
        results.append(F.grid_sample(arguments[0], arguments[1]).item())
    """)
    assert old.results == [0.25, 2]


def test_the_old_upsample_is_still_torchs_class(execute):
    old = execute("""
        from torch.nn import Upsample

        class Own(Upsample): ...
        layers = [kind(scale_factor=2, mode="bilinear") for kind in (Upsample, Own)]
    """)
    assert [layer.align_corners for layer in old.layers] == [True, True]
    assert [type(layer) for layer in old.layers] == [torch.nn.Upsample, old.Own]
    assert isinstance(torch.nn.Upsample(2), old.Upsample)
    assert not isinstance(torch.nn.Upsample(2), old.Own)


def test_yaml_keeps_what_the_project_registers(execute, monkeypatch):
    yaml = pytest.importorskip("yaml")
    for loader in (yaml.Loader, yaml.FullLoader, yaml.UnsafeLoader):
        monkeypatch.setattr(loader, "yaml_constructors", loader.yaml_constructors.copy())
    old = execute("""
        import yaml
        yaml.add_constructor("!twice", lambda loader, node: 2 * loader.construct_scalar(node))
        value = yaml.load("!twice a")
    """)
    assert old.value == "aa"


def test_loads_do_not_wait_for_each_other(execute):
    old = execute("""
        import io, numpy as np, torch
        from concurrent.futures import ThreadPoolExecutor

        torch.save([torch.ones(1), np.float64(2)], "a.pt")
        def meanwhile(storage, _):
            ThreadPoolExecutor().submit(lambda: torch.load("a.pt")).result(timeout=60)
            return storage
        loaded = torch.load("a.pt", map_location=meanwhile)
    """)
    assert old.loaded == [1, 2]


def test_a_checkpoint_from_before_zip_files_loads_where_torch_allows_it(execute):
    code = """
        import numpy as np, torch
        torch.save({}, "a.pt", _use_new_zipfile_serialization=False)
        loaded = torch.load("a.pt")
    """
    with_numpy = code.format("[torch.ones(1), np.float64(2)]")
    try:
        execute(code.format("torch.ones(1)"), restored=False)
    except pickle.UnpicklingError:  # this torch takes the format for unsafe
        with pytest.raises(pickle.UnpicklingError, match="not in the zipfile format"):
            execute(with_numpy)
    else:
        assert execute(with_numpy).loaded == [1, 2]


def test_numpy_numbers_still_compile(execute):
    old = execute("import numpy as np\ndef scale(x): return x / float(np.sqrt(x.shape[0]))")
    assert torch.compile(old.scale, fullgraph=True, backend="eager")(torch.ones(4))[0] == 0.5


def test_what_python_takes_is_taken(execute):
    assert execute("total = " + " + ".join(["len('a')"] * 900)).total == 900
    old = execute("from __future__ import annotations\nimport numpy as np\nflag: np.bool")
    assert old.__annotations__ == {"flag": "np.bool"}
    namespace = {}
    exec(compile_restored(b"x = 1\n\n# caf\xe9\n", "old.py", None), namespace)
    assert namespace["x"] == 1


def test_a_chain_of_calls_fails_on_its_own_line(execute):
    with pytest.raises(ValueError, match="substring") as caught:
        execute("('a'\n .upper()\n .index('b'))")
    assert traceback.extract_tb(caught.tb)[-1].lineno == 3


WARP = """
    import numpy as np, torch
    from torch import nn
    from torch.nn.functional import affine_grid

    class Warp(nn.Module):
        def forward(self, x):
            size = [int(x.size(0)), 1, int(x.size(2) * x.size(1) / x.size(1)), x.size(3)]
            grid = affine_grid(torch.eye(2, 3)[None] * 0.5, size)
            both = nn.functional.grid_sample(x, (grid)) + nn.functional.grid_sample(
                x.float(),
                grid=nn.functional.affine_grid(torch.eye(2, 3)[None] * 0.5, size),  # a, comment
            )
            line = nn.functional.upsample(x[0], size=[5], mode="linear")
            return both / torch.mean(x) * line[0, 0, 1]
"""


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda layer: layer, id="eager"),
        pytest.param(
            lambda layer: saved_and_loaded(torch.jit.script(layer)),
            id="scripted",
            marks=needs_torchscript,
        ),
        pytest.param(
            lambda layer: torch.compile(layer, fullgraph=True, backend="eager"), id="compiled"
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:`nn.functional.upsample` is deprecated")
def test_a_layer_keeps_the_old_default(execute, convert):
    x = torch.tensor([[[[0.0, 4], [0, 4]]]])
    assert convert(execute(WARP).Warp())(x).flatten().tolist() == [1, 3, 1, 3]
