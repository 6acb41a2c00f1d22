"""Which torch the build backend builds for, and what pip makes of that. Nothing is compiled."""

import shutil
import sys
import tarfile
import venv
import zipfile

import pytest

from encoding_ops import __version__
from installations import TORCH_MINOR
from support import ROOT, attempt, failure_of, run, run_python

BACKEND = ROOT / "python/pip_backend"
WITHOUT_CMAKE = {"wheel.cmake": "false"}


def call_hook(name, folder, *arguments, cwd=ROOT, **environment):
    code = f"import encoding_ops_backend as b; print(b.{name}(*{[str(folder), *arguments]}))"
    printed = run_python("-c", code, cwd=cwd, **{"PYTHONPATH": BACKEND} | environment)
    return folder / printed.splitlines()[-1]


def test_wheel_names_its_torch_in_its_version_and_pins_none(tmp_path):
    metadata = (call_hook("prepare_metadata_for_build_wheel", tmp_path) / "METADATA").read_text()
    assert f"\nVersion: {__version__}+torch{TORCH_MINOR}\n" in metadata
    assert "\nRequires-Dist: torch>=2.6\n" in metadata


def test_sdist_holds_no_build_and_its_wheel_has_its_version(tmp_path):
    with tarfile.open(call_hook("build_sdist", tmp_path)) as sdist:
        assert [name for name in sdist.getnames() if name.endswith((".so", "/built_for.h"))] == []
        sdist.extractall(tmp_path, filter="data")
    unpacked = tmp_path / f"encoding_ops-{__version__}"
    metadata = call_hook("prepare_metadata_for_build_wheel", tmp_path, cwd=unpacked) / "METADATA"
    assert f"\nVersion: {__version__}\n" in metadata.read_text()


def test_release_wheel_takes_the_builds_that_it_is_given_and_no_other(tmp_path):
    library = tmp_path / "builds/torch2.6-abi0/lib/libencoding_ops.so"
    library.parent.mkdir(parents=True)
    library.touch()
    wheel = call_hook("build_wheel", tmp_path, ENCODING_OPS_BUILDS=tmp_path / "builds")
    assert wheel.name.startswith(f"encoding_ops-{__version__}-py3-none-linux_")
    with zipfile.ZipFile(wheel) as archive:
        libraries = [name for name in archive.namelist() if name.endswith(".so")]
    assert libraries == [f"encoding_ops/{library.relative_to(tmp_path)}"]


def test_other_systems_are_refused_before_anything_is_downloaded():
    code = """
import platform, encoding_ops_backend as backend
platform.system = lambda: "Darwin"
backend.get_requires_for_build_wheel()
"""
    error = failure_of(sys.executable, "-c", code, cwd=ROOT, PYTHONPATH=BACKEND)
    assert error.strip() == "encoding-ops: Linux only, but this build is for Darwin."


def environment_with(folder, torch_version):
    venv.create(folder, symlinks=True)
    if torch_version:
        add_mock_torch(next(folder.glob("lib/*/site-packages")), torch_version)
    return folder / "bin/python"


def add_mock_torch(site, version):
    (site / "torch").mkdir(parents=True)
    (site / "torch/__init__.py").touch()
    (site / f"torch-{version}.dist-info").mkdir()
    (site / f"torch-{version}.dist-info/METADATA").write_text(
        f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
    )
    return site


def pip(python, *arguments):
    options = "--python", python, "--isolated"
    return attempt(sys.executable, "-m", "pip", *options, *arguments, "--no-index", PYTHONPATH=None)


def ask_backend(python, project):
    """Through pip and its isolation, with a backend that only says which torch it has found."""
    shutil.copytree(BACKEND, project)
    (project / "probe.py").write_text(
        "import sys, target_torch\nsys.exit(f'found {target_torch.find_torch().minor}')"
    )
    (project / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "probe"\nbackend-path = ["."]'
    )
    return pip(python, "install", project).stderr


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        ("2.8.0+cpu", "found 2.8\n"),
        ("2.12.0a0", "found 2.12\n"),
        ("2.5.1", "needs torch 2.6 or newer, but 2.5.1 is installed"),
        (None, "the build sees none. Install torch first"),
    ],
)
def test_finds_torch_past_pips_isolation(tmp_path, installed, expected):
    python = environment_with(tmp_path / "venv", installed)
    assert expected in ask_backend(python, tmp_path / "project")


def test_a_torch_on_the_users_pythonpath_comes_first_without_isolation(tmp_path):
    python = environment_with(tmp_path / "venv", "2.8.0")
    search_path = f"{BACKEND}:{add_mock_torch(tmp_path / 'site', '2.7.1')}"
    code = "import target_torch; print(target_torch.find_torch().minor)"
    assert run(python, "-c", code, PYTHONPATH=search_path) == "2.7\n"


@pytest.fixture(scope="module")
def wheelhouse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    for version in ("2.9.1", "2.11.0"):
        search_path = f"{BACKEND}:{add_mock_torch(folder / version, version)}"
        call_hook("build_wheel", folder, WITHOUT_CMAKE, PYTHONPATH=search_path)
    return folder


@pytest.mark.parametrize(
    ("installed", "wanted", "taken"),
    [
        ("2.11.0", "", "2.11"),
        ("2.9.1", f"=={__version__}+torch2.9", "2.9"),
        ("2.12.0", "", "2.11"),  # as from pip's cache: the import will say to build again
    ],
)
def test_pip_chooses_among_wheels_and_keeps_torch(wheelhouse, installed, wanted, taken, tmp_path):
    python = environment_with(tmp_path, installed)
    result = pip(python, "install", "--dry-run", "-f", wheelhouse, f"encoding-ops{wanted}")
    plan = result.stdout.splitlines()[-1].replace("_", "-")
    assert plan == f"Would install encoding-ops-{__version__}+torch{taken}"
