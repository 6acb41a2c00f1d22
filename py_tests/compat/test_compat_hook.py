"""Which modules the hook serves, which it leaves alone, and as which generation."""

import pickle
import re
import sys
from importlib import reload
from types import ModuleType

import pytest
import torch

import repositories
from encoding_ops import compat
from encoding_ops.compat import _table
from legacy import hook
from repositories import inside, packages, write
from support import ROOT

# BatchNorm2d is unbiased, SyncBatchNorm is unbiased, syncbatchnorm returns a tuple.
BEHAVIOURS = {
    "0.4": (True, False, False),
    "0.5": (True, False, False),
    "fastfcn": (True, True, False),
    "1.0": (False, False, False),
    "2021": (False, False, True),
}
each_generation = pytest.mark.parametrize("generation", BEHAVIOURS)


def behaviour_of(encoding):
    x = torch.tensor([[0.0], [2.0]])
    layers = [encoding.nn.BatchNorm2d(1, momentum=1), encoding.nn.SyncBatchNorm(1, momentum=1)]
    for layer in layers:
        layer(x)
    unbiased = [{1: False, 2: True}[layer.running_var.item()] for layer in layers]
    result = encoding.functions.syncbatchnorm(x, None, None, torch.zeros(1), torch.ones(1), {})
    return *unbiased, isinstance(result, tuple)


@each_generation
@pytest.mark.parametrize("name", ["encoding", "forks.danet.encoding"])
def test_a_vendored_package_tells_its_generation(tmp_path, generation, name):
    files = repositories.pytorch_encoding(generation)
    write(tmp_path, files if name == "encoding" else inside("forks/danet", files))
    with hook(tmp_path) as old:
        encoding = old(name)
        assert behaviour_of(encoding) == BEHAVIOURS[generation]
        assert encoding.__version__[:3] == {"fastfcn": "0.5", "2021": "1.2"}.get(
            generation, generation
        )
        assert encoding.nn.Encoding.__module__ == f"{name}.nn.encoding"
        assert encoding.gpu.non_max_suppression is encoding.cpu.non_max_suppression


@each_generation
@pytest.mark.parametrize("files", [{}, repositories.pytorch_encoding("0.5")], ids=["alone", "fork"])
def test_an_argument_overrides_the_generation(tmp_path, generation, files):
    with hook(write(tmp_path, files), generation) as old:
        compat.install()
        assert behaviour_of(old("encoding")) == BEHAVIOURS[generation]


@pytest.mark.parametrize("text", [None, "", "print 'Python 2'"])
def test_the_default_is_the_newest(tmp_path, text):
    if text is not None:
        write(
            tmp_path, repositories.pytorch_encoding("1.0") | {"encoding/functions/syncbn.py": text}
        )
    with hook(tmp_path) as old:
        assert behaviour_of(old("encoding")) == BEHAVIOURS["2021"]


def test_installing_again_changes_nothing(old):
    finders, encoding = sys.meta_path.copy(), old("encoding")
    compat.install()
    compat.install(encoding_generation="2021")
    with pytest.raises(RuntimeError, match=r"cannot switch to .*'0\.4'.* imported as '2021'"):
        compat.install(encoding_generation="0.4")
    with pytest.raises(ValueError, match=r"encoding_generation to be one of .*, got 0\.4"):
        compat.install(encoding_generation=0.4)
    assert sys.meta_path == finders
    assert old("encoding") is encoding
    reload(encoding.functions)
    assert behaviour_of(encoding) == BEHAVIOURS["2021"]


def test_installing_too_late_warns(monkeypatch):
    monkeypatch.setitem(sys.modules, "correlation_cuda", ModuleType("correlation_cuda"))
    with pytest.warns(UserWarning, match="cannot replace correlation_cuda,") as caught, hook():
        pass
    assert caught[0].filename.endswith("legacy.py")


def test_an_existing_version_is_kept(tmp_path):
    version = {"encoding/version.py": "__version__ = '0.5.1+mine'"}
    with hook(write(tmp_path, repositories.pytorch_encoding("0.5") | version)) as old:
        assert old("encoding").__version__ == "0.5.1+mine"


@each_generation
@pytest.mark.filterwarnings("ignore:invalid escape")
def test_no_import_of_a_vendored_package_starts_its_build(tmp_path, generation):
    own = {"encoding/functions/customize.py": "from .. import lib\nOWN = lib.cpu\nmoments = None"}
    with hook(write(tmp_path, repositories.pytorch_encoding(generation) | own)) as old:
        encoding, customize = old("encoding"), old("encoding.functions.customize")
        old("encoding.functions.syncbn"), old("encoding.functions.rectify")
        assert callable(encoding.functions.rectify)
        assert customize.moments is encoding.functions.moments
        assert customize.OWN.non_max_suppression is encoding.cpu.non_max_suppression
        with pytest.raises(AttributeError, match=r"lib\.gpu\.batchnorm_forward is not provided"):
            _ = old("encoding.lib").gpu.batchnorm_forward


def test_the_submodules_of_the_functions_need_no_copy(old):
    assert old("encoding.functions.syncbn").moments is old("encoding.functions").moments


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("utils.cython_nms", "utils/cython_nms.pyx"),
        ("utils.cython_bbox", "utils/cython_bbox.pyx"),
        ("model.utils.cython_bbox", "model/utils/bbox.pyx"),
        ("model._C", "model/csrc/ROIAlign.h"),
    ],
)
def test_a_common_name_is_served_only_beside_its_source(tmp_path, module, source):
    with hook(write(tmp_path, packages("utils", "model", "model/utils"))) as old:
        with pytest.raises(ModuleNotFoundError, match="No module named"):
            old(module)
        write(tmp_path, {source: ""})
        assert old(module).__all__


def test_flownet2s_first_layout_is_served_under_any_name(tmp_path):
    files = {"flownet/resample2d_package/modules/resample2d.py": repositories.BUILDS}
    with hook(write(tmp_path, files)) as old:
        layer = old("flownet.resample2d_package.modules.resample2d").Resample2d()
    assert layer(torch.ones(1, 3, 2, 2), torch.zeros(1, 2, 2, 2)).eq(1).all()


@pytest.mark.parametrize(
    "statement",
    [
        "import encoding; encoding.models",
        "import encoding.models",
        "from encoding import models",
        "from encoding.models import get_model",
        "import encoding; encoding.nn.JPU",
        "from encoding.nn import JPU",
        "from encoding.functions import batchnormeval",
        "import encoding; encoding.gpu.batchnorm_forward",
        "from my_package.FilterInterpolation import AdaptiveWeightInterpolationModule",
    ],
)
@pytest.mark.usefixtures("old")
def test_what_is_not_provided_says_so(statement):
    kind = AttributeError if ";" in statement else ImportError
    with pytest.raises(
        kind, match=r"\w\.\w+ is not provided: .*encoding_ops\.compat.* has only \w"
    ):
        exec(statement)


def test_the_native_modules_of_pytorch_encoding_hold_only_detection(old):
    both = ["non_max_suppression", "roi_align_forward", "roi_align_backward"]
    assert old("encoding.cpu").__all__ == both
    assert old("encoding.gpu").__all__ == [*both, "box_encoder", "random_horiz_flip"]


@pytest.mark.parametrize("name", ["networks", "PWCNet", "model", "modeling", "utils", "mmcv"])
def test_the_users_own_packages_are_never_made_up(name):
    with hook() as old, pytest.raises(ModuleNotFoundError, match=f"No module named '{name}'"):
        old(name)


def test_a_bare_folder_is_not_taken_for_the_package(tmp_path):
    with hook(write(tmp_path, {"encoding/own.py": "OWN = True", "rfconv/README.md": ""})) as old:
        assert old("encoding").nn.RFConv2d is old("rfconv").RFConv2d
        assert old("encoding.own").OWN


def test_namesakes_are_left_alone(tmp_path):
    names = ["codec.encoding.functions", "ports.correlation_package.correlation", "ports.rfconv"]
    files = {f"{name.replace('.', '/')}.py": "OWN = True" for name in [*names, "encoding"]}
    with hook(write(tmp_path, files | packages("ports/model"))) as old:
        assert all(old(name).OWN for name in [*names, "encoding"])
        for absent in ("codec.encoding.version", "ports.model.nms"):
            with pytest.raises(ModuleNotFoundError, match="No module named"):
                old(absent)


@pytest.mark.parametrize(
    "package", ["correlation_package_pytorch1_0", "models.correlation_package"]
)
def test_an_old_style_copy_of_flownet2s_wrapper_is_replaced(tmp_path, package):
    path = f"{package.replace('.', '/')}/correlation.py"
    with hook(write(tmp_path, {path: repositories.OLD_STYLE_CORRELATION})) as old:
        function = old(f"{package}.correlation").CorrelationFunction(1, 1, 1, 1, 1)
    assert function(torch.ones(1, 2, 3, 3), torch.ones(1, 2, 3, 3)).shape == (1, 9, 3, 3)


def test_every_name_imports_and_can_be_pickled(old):
    for name in sorted(_table.NAMES - {_table.DCN_V2}):
        imported = {}
        exec(f"from {name} import *", imported)
        for key in old(name).__all__:
            assert type(pickle.loads(pickle.dumps(imported[key]))) is type(imported[key])


def test_every_old_name_is_documented():
    pages = [(ROOT / "docs" / page).read_text() for page in ("old-names.md", "migration.md")]
    words = set(re.findall(r"\w+", "\n".join(pages)))
    names = {name for held in _table.modules("2021").values() for name in held}
    spelt_out = {name.removesuffix("Layer").removesuffix("Module") for name in names} - {""}
    tops = {module.partition(".")[0] for module in _table.NAMES}
    assert {name for name in spelt_out | tops if not words & {name, f"{name}Module"}} == set()
