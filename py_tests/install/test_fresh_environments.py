"""Installs as users do, from a copy of the checkout. Each test builds the whole library."""

import json
import re
import shutil
import sys
import zipfile

import pytest

from doc_samples import activated, run_shell, runs_sample
from installations import (
    NO_BUILD_SETTINGS,
    NVCC,
    PROGRAMS,
    assert_client_works,
    needs_nvcc,
    torch_prefix,
)
from support import ROOT, attempt, failure_of, run

pytestmark = pytest.mark.slow

# Neither the newest nor the one that the project develops with. conda-forge has a CPU-only build.
OLDER_TORCH = "2.10"
CLEAN = NO_BUILD_SETTINGS | {"PYTHONPATH": None}
CPU_ONLY = CLEAN | {"ENCODING_OPS_CUDA": "OFF"}


def make_venv(folder, *packages):
    run(sys.executable, "-m", "venv", folder)
    python = folder / "bin/python"
    run(python, "-m", "pip", "install", "--upgrade", "pip", *packages, **CLEAN)
    return python


def torch_files(python):
    """When torch was installed, and which."""
    (record,) = python.parents[1].glob("lib/python3.??/site-packages/torch-*.dist-info/RECORD")
    return record, record.stat().st_mtime_ns


def assert_trains_without_a_compiler(python, tmp_path):
    """Returns the doctor's findings."""
    bare = CLEAN | {"PATH": "", "cwd": tmp_path}
    assert run(python, PROGRAMS / "train.py", **bare) == "trained, scripted and ran\n"
    return json.loads(attempt(python, "-m", "encoding_ops", "doctor", "--json", **bare).stdout)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environments")
    yield folder
    run("chmod", "-R", "u+w", folder)
    shutil.rmtree(folder)  # pytest would keep these gigabytes


@pytest.fixture(scope="module")
def source(scratch):
    """A git repository with the working tree's files."""
    folder = scratch / "source"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def older_environment(scratch):
    return make_venv(scratch / "older", f"torch=={OLDER_TORCH}.*", "uv")


@pytest.fixture
def python(older_environment):
    """Has torch, and must have the same one afterwards."""
    before = torch_files(older_environment)
    yield older_environment
    assert torch_files(older_environment) == before
    run(older_environment, "-m", "pip", "uninstall", "-y", "encoding-ops", **CLEAN)


@pytest.fixture(scope="module")
def conda_python(scratch):
    """Another Python version, with a CPU-only torch."""
    conda = shutil.which("micromamba") or shutil.which("conda")
    if conda is None:
        pytest.skip("there is neither micromamba nor conda")
    packages = [
        f"pytorch-cpu={OLDER_TORCH}",
        f"python={'3.13' if sys.version_info.minor == 12 else '3.12'}",
        "pip",
    ]
    run(conda, "create", "-y", "-p", scratch / "conda", "-c", "conda-forge", *packages)
    return scratch / "conda/bin/python"


@pytest.fixture(scope="module")
def wheel(older_environment, source, scratch):
    """With CUDA if there is nvcc."""
    settings = CLEAN | {"TORCH_CUDA_ARCH_LIST": "7.5+PTX" if NVCC else None}
    run(
        older_environment,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "-w",
        scratch / "dist",
        source,
        **settings,
    )
    (wheel,) = scratch.glob("dist/*.whl")
    return wheel


@runs_sample("install.md", "pip install .")
def test_pip_builds_for_the_torch_that_is_there(code, python, source, tmp_path):
    run_shell(code, cwd=source, CUDA_VISIBLE_DEVICES="", **CPU_ONLY | activated(python))
    findings = assert_trains_without_a_compiler(python, tmp_path)
    assert findings["built"]["torch"].startswith(OLDER_TORCH)
    package = run(python, "-c", "import encoding_ops as e; print(e.cmake_prefix_path())", **CLEAN)
    assert_client_works(tmp_path / "client", f"-DCMAKE_PREFIX_PATH={package.strip()}")


def test_git_install_and_the_remedy_that_repairs_a_change_of_torch(source, scratch, tmp_path):
    python = make_venv(scratch / "newest")
    error = failure_of(python, "-m", "pip", "install", "torch==2.8.0", source, **CPU_ONLY)
    assert "Install torch first" in error
    run(python, "-m", "pip", "install", "torch", **CLEAN)
    run(python, "-m", "pip", "install", f"git+file://{source}", **CPU_ONLY)
    newest = assert_trains_without_a_compiler(python, tmp_path)["built"]["torch"]

    run(python, "-m", "pip", "install", f"torch=={OLDER_TORCH}.*", **CLEAN)
    error = failure_of(python, "-c", "import encoding_ops", **CLEAN)
    assert f"built for torch {newest}, but torch {OLDER_TORCH}" in error
    run("sh", "-c", re.search(r"Build it again:\n(.*)", error)[1], **CPU_ONLY)
    findings = assert_trains_without_a_compiler(python, tmp_path)
    assert findings["built"]["torch"].startswith(OLDER_TORCH)


@runs_sample("install.md", "uv pip install")
def test_uv(code, python, source, tmp_path):
    run_shell(code, cwd=source, **CPU_ONLY | activated(python))
    assert assert_trains_without_a_compiler(python, tmp_path)["built"]["cuda"] is None


def test_uv_editable(python, source, tmp_path):
    install = [python.parent / "uv", "pip", "install", "--python", python]
    assert "--no-build-isolation" in failure_of(*install, source, **CPU_ONLY)
    run(*install, "torch", "scikit-build-core", **CLEAN)
    run(*install, "--no-build-isolation", "-e", source, **CPU_ONLY)
    assert assert_trains_without_a_compiler(python, tmp_path)["built"]["cuda"] is None


def test_wheel_is_complete_and_holds_no_path_of_this_machine(wheel, scratch):
    assert f"+torch{OLDER_TORCH}-py3-none-linux_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        files = {name.split("/", 1)[1]: archive.read(name) for name in archive.namelist()}
    assert "Requires-Dist: torch>=2.6\n" in files["METADATA"].decode()
    assert {
        "lib/libencoding_ops.so",
        "lib/cmake/EncodingOps/EncodingOpsConfig.cmake",
        "include/encoding_ops/encoding_ops.h",
        "include/encoding_ops/built_for.h",
    } <= set(files)
    path = re.compile(rb"/(tmp|home|root|usr/local)/|" + re.escape(bytes(scratch)))
    binary = {name: data for name, data in files.items() if not name.endswith("machine.py")}
    assert [name for name, data in binary.items() if path.search(data)] == []


@needs_nvcc
@runs_sample("install.md", "pip wheel")
def test_portable_wheel(code, python, source, tmp_path):
    checkout = shutil.copytree(source, tmp_path / "checkout")
    run_shell(code, cwd=checkout, timeout=3 * 3600, **CLEAN | activated(python))
    (wheel,) = checkout.glob("*.whl")
    run(python, "-m", "pip", "install", wheel, **CLEAN)
    built = assert_trains_without_a_compiler(python, tmp_path)["built"]
    assert {"sm_75", "sm_80", "sm_90"} <= set(built["cuda_architectures"])


@pytest.mark.parametrize("environment", ["python", "conda_python"])
def test_one_wheel_runs_under_cuda_and_cpu_builds_of_torch(wheel, environment, request, tmp_path):
    python = request.getfixturevalue(environment)
    run(python, "-m", "pip", "install", wheel, **CLEAN)
    (package,) = python.parents[1].glob("lib/python3.??/site-packages/encoding_ops")
    run("chmod", "-R", "a-w", package)
    findings = assert_trains_without_a_compiler(python, tmp_path)
    run("chmod", "-R", "u+w", package)
    assert (findings["built"]["cuda"] is None) == (NVCC is None)
    assert (findings["present"]["torch_cuda"] is None) == (environment == "conda_python")


@runs_sample("install.md", "manylinux")
def test_release_wheel(code, python, tmp_path):
    if not any(ROOT.glob("dist/*.whl")):
        pytest.skip("there is no release wheel: run scripts/wheel")
    run_shell(code, cwd=ROOT / "dist", CUDA_VISIBLE_DEVICES="", **CLEAN | activated(python))
    built = assert_trains_without_a_compiler(python, tmp_path)["built"]
    assert built["torch"].startswith(OLDER_TORCH)
    assert {"sm_60", "sm_120", "compute_120"} <= set(built["cuda_architectures"])


@runs_sample("install.md", "-DLibtorch_ROOT")
def test_plain_cmake_with_a_libtorch_folder(code, source, tmp_path):
    (tmp_path / "libtorch").mkdir()
    for name in ("include", "lib", "share"):
        (tmp_path / "libtorch" / name).symlink_to(torch_prefix() / name)
    checkout = shutil.copytree(source, tmp_path / "checkout")
    code = code.replace("-DLibtorch_ROOT", "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON -DLibtorch_ROOT")
    run_shell(code.replace("/path/to", str(tmp_path)), cwd=checkout, **CPU_ONLY)
    assert_client_works(tmp_path / "client", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix")


def test_plain_cmake_with_condas_torch(source, conda_python, tmp_path):
    build = tmp_path / "build"
    run("cmake", f"-S{source}", f"-B{build}", f"-DPython_EXECUTABLE={conda_python}", **CPU_ONLY)
    run("cmake", "--build", build, "--parallel", 2)
    run("cmake", "--install", build, "--prefix", tmp_path / "prefix")
    assert_client_works(tmp_path / "client", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix")
