"""What users saved or wrote under an earlier release must still work. See released/README.md."""

import re
import zipfile

import pytest
import torch
from torch.testing import assert_close
from torch.torch_version import TorchVersion

import encoding_ops
from every_operator import EveryOperator, outputs_and_gradients
from interfaces import INTERFACES, RELEASED, pinned
from support import needs_torchscript

RELEASES = sorted(path.parent for path in RELEASED.glob("*/case.pt"))
PIN = "run python py_tests/pin_release.py"

each_interface = pytest.mark.parametrize("file", INTERFACES)
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def assert_gives_the_saved_results(model, release, device="cpu"):
    case = torch.load(release / "case.pt", map_location=device)
    got = outputs_and_gradients(model, case["inputs"], names=case["outputs"])
    assert_close(got, {key: case[key] for key in got})


@each_interface
def test_nothing_released_is_removed_or_changed(file):
    assert pinned(file) - INTERFACES[file]() == set()


@each_interface
def test_everything_new_is_pinned(file):
    assert INTERFACES[file]() - pinned(file) == set(), PIN


def test_this_version_has_saved_models():
    assert RELEASED / encoding_ops.__version__ in RELEASES, PIN


@each_release
@needs_torchscript
def test_scripted_model(release, device):
    model = torch.jit.load(release / "scripted.pt", map_location=device)
    assert_gives_the_saved_results(model, release, device)


@each_release
def test_exported_program(release):
    saved_by = TorchVersion(torch.load(release / "case.pt")["torch"].partition("+")[0])
    if torch.__version__ < saved_by:
        pytest.skip(f"a program from torch {saved_by} is not meant for an older one")
    try:
        torch.export.load(release / "torch_only.pt2")
    except Exception as error:  # torch promises no particular type
        if torch.__version__.startswith(saved_by):
            raise
        pytest.skip(f"this torch reads no program from torch {saved_by}: {error}")
    assert_gives_the_saved_results(torch.export.load(release / "exported.pt2").module(), release)


@each_release
def test_state_dicts(release):
    model = EveryOperator()
    for name, state in torch.load(release / "state_dicts.pt").items():
        model.get_submodule(name).load_state_dict(state, strict=True)
    assert_gives_the_saved_results(model, release)


@each_release
def test_pickled_layers(release):
    saved = torch.load(release / "pickles.pt", weights_only=False)
    assert isinstance(saved["converted"], torch.nn.BatchNorm1d)
    model = EveryOperator()
    for name, layer in saved["of_model"].items():
        setattr(model, name, layer)
    assert_gives_the_saved_results(model, release)
    assert_gives_the_saved_results(torch.nn.SyncBatchNorm.convert_sync_batchnorm(model), release)


@each_release
def test_files_hold_no_path_of_a_source_file(release):
    for path in release.iterdir():
        with zipfile.ZipFile(path) as archive:
            held = b"".join(map(archive.read, archive.namelist()))
        assert not re.findall(rb"[\w./-]*/\w+\.py\b", held), path.name
