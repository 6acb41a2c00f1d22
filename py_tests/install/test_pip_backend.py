"""Which torch the build backend builds for. Nothing is compiled or downloaded."""

import sys
import tarfile
import venv

import pytest

from installations import TORCH_MINOR
from support import ROOT, attempt, failure_of, run_python

BACKEND = ROOT / "python/pip_backend"


def call_hook(name, folder):
    code = f"import encoding_ops_backend as backend; print(backend.{name}({str(folder)!r}))"
    return folder / run_python("-c", code, cwd=ROOT, PYTHONPATH=BACKEND).splitlines()[-1]


def test_wheel_requires_the_minor_version_that_is_installed(tmp_path):
    metadata = (call_hook("prepare_metadata_for_build_wheel", tmp_path) / "METADATA").read_text()
    assert f"Requires-Dist: torch=={TORCH_MINOR}.*\n" in metadata


def test_sdist_takes_any_torch_and_holds_no_build(tmp_path):
    with tarfile.open(call_hook("build_sdist", tmp_path)) as sdist:
        names = sdist.getnames()
        metadata = sdist.extractfile(f"{names[0].split('/')[0]}/PKG-INFO").read().decode()
    assert "Requires-Dist: torch>=2.6\n" in metadata
    assert "dynamic: requires-dist" in metadata.lower()
    assert [name for name in names if name.endswith((".so", "/built_for.h"))] == []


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
    (site / "torch").mkdir()
    (site / "torch/__init__.py").touch()
    (site / "torch-0.dist-info").mkdir()
    (site / "torch-0.dist-info/METADATA").write_text(f"Name: torch\nVersion: {version}\n")


def ask_backend(installer, builder, **environment):
    """As an installer does: from a child process, in an isolated environment."""
    code = "import target_torch; torch = target_torch.find_torch(); print(torch and torch.minor)"
    child = f"[{str(builder)!r}, '-c', {code!r}], env={{'PYTHONPATH': {str(BACKEND)!r}}}"
    start = f"import subprocess, sys; sys.exit(subprocess.call({child}))"
    return attempt(installer, "-c", start, **{"PYTHONPATH": None} | environment)


@pytest.mark.parametrize(
    ("installed", "in_build_environment", "expected"),
    [("2.8.0+cpu", None, "2.8"), ("2.8.0", "2.9.0a0", "2.9"), (None, None, "None")],
)
def test_finds_torch_past_build_isolation(tmp_path, installed, in_build_environment, expected):
    installer = environment_with(tmp_path / "target", installed)
    builder = environment_with(tmp_path / "build", in_build_environment)
    assert ask_backend(installer, builder).stdout == f"{expected}\n"


def test_finds_a_torch_on_the_users_pythonpath(tmp_path):
    add_mock_torch(tmp_path, "2.7.1")
    python = environment_with(tmp_path / "target", None)
    assert ask_backend(python, python, PYTHONPATH=tmp_path).stdout == "2.7\n"


def test_an_old_torch_is_refused_and_not_replaced(tmp_path):
    python = environment_with(tmp_path, "2.5.1")
    assert "needs torch 2.6 or newer, but 2.5.1 is installed" in ask_backend(python, python).stderr


def test_uv_is_told_the_command_that_keeps_torch(tmp_path):
    builder = environment_with(tmp_path, None)
    uv = tmp_path / "bin/uv"
    uv.symlink_to(builder)
    assert "uv pip install --no-build-isolation" in ask_backend(uv, builder).stderr
