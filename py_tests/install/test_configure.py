"""Configuring the build: what it settles on, and the one line with which it stops."""

import json
import re
import shutil

import pytest

from installations import (
    CXX,
    NO_BUILD_SETTINGS,
    NVCC,
    TORCH,
    mock_libtorch,
    needs_nvcc,
    script,
    torch_prefix,
)
from support import ROOT, attempt

NO_NVCC = {"CUDACXX": "/no/such/nvcc"}


@pytest.fixture
def configure(tmp_path):
    def configure(*options, libtorch=TORCH, **environment):
        found_by = [f"-DLibtorch_ROOT={libtorch}"] if libtorch else []
        command = ["cmake", f"-S{ROOT}", f"-B{tmp_path / 'build'}", *found_by, *options]
        return attempt(*command, **NO_BUILD_SETTINGS | environment)

    return configure


def reason_of(result):
    assert result.returncode != 0
    assert result.stderr.count("CMake Error") == 1
    assert len(result.stderr.splitlines()) < 12
    return re.search(r"^ +encoding-ops: (.*)", result.stderr, re.MULTILINE)[1]


def build_info_of(result, tmp_path):
    assert result.returncode == 0, result.stderr
    return json.loads((tmp_path / "build/build_info.json").read_text())


@pytest.mark.parametrize("system", ["Darwin", "Windows"])
def test_other_systems_are_refused_before_any_compiler_is_tried(configure, system):
    result = configure(f"-DCMAKE_SYSTEM_NAME={system}", CXX="/no/such/compiler")
    assert reason_of(result) == f"Linux only, but this build is for {system}."


def test_no_nvcc_unasked_gives_a_cpu_build_that_says_so(configure, tmp_path):
    result = configure(**NO_NVCC)
    assert build_info_of(result, tmp_path)["cuda"] is None
    assert "no nvcc was found, so this build is for the CPU only" in result.stderr


def test_cpu_only_ignores_the_toolkit_and_the_architectures(configure, tmp_path):
    broken = script(tmp_path / "nvcc", "exit 1")
    result = configure(ENCODING_OPS_CUDA="off", TORCH_CUDA_ARCH_LIST="9.0", CUDACXX=broken)
    assert build_info_of(result, tmp_path)["cuda_architectures"] == []


@pytest.mark.parametrize(
    "setting",
    ["ENCODING_OPS_CUDA=ON", "ENCODING_OPS_CUDA=portable", "TORCH_CUDA_ARCH_LIST=8.0;9.0"],
)
def test_asking_for_cuda_without_nvcc_fails(configure, setting):
    reason = reason_of(configure(f"-D{setting}", **NO_NVCC))
    assert reason.startswith(f"{setting} asks for CUDA, but no nvcc was found")


def test_unknown_switch(configure):
    assert "must be AUTO, ON, NATIVE" in reason_of(configure(ENCODING_OPS_CUDA="maybe"))


@needs_nvcc
def test_architectures_reach_nvcc(configure, tmp_path):
    info = build_info_of(configure(TORCH_CUDA_ARCH_LIST="8.0;9.0+PTX"), tmp_path)
    assert info["cuda_architectures"] == ["sm_80", "sm_90", "compute_90"]
    commands = json.loads((tmp_path / "build/compile_commands.json").read_text())
    command = next(entry["command"] for entry in commands if entry["file"].endswith("bn_cuda.cu"))
    assert re.findall(r"code=\[(.*?)\]", command) == ["sm_80", "compute_90,sm_90"]


def test_old_toolkit(configure, tmp_path):
    nvcc = script(tmp_path / "nvcc", "echo Cuda compilation tools, release 12.0, V12.0.76")
    assert f"{nvcc} is not the nvcc of CUDA 12.1 or newer" in reason_of(configure(CUDACXX=nvcc))


@needs_nvcc
def test_host_compiler_that_nvcc_rejects(configure, tmp_path):
    future = script(tmp_path / "g++", f'exec {shutil.which(CXX)} -w -D__GNUC__=99 "$@"')
    reason = reason_of(configure(CUDACXX=NVCC, CUDAHOSTCXX=future))
    assert f"does not work with {future} (unsupported GNU version). Set CUDAHOSTCXX" in reason


def test_old_compiler(configure, tmp_path):
    versions = "-D__GNUC__=9 -D__clang_major__=9"
    old = script(tmp_path / "g++", f'exec {shutil.which(CXX)} -w {versions} "$@"')
    assert "is too old. Set CXX to g++ 11" in reason_of(configure(CXX=old))


def test_compiler_that_torchs_headers_reject(configure, tmp_path):
    libtorch = mock_libtorch(tmp_path / "libtorch", "2.99.0")
    (libtorch / "include/c10/core").mkdir(parents=True)
    (libtorch / "include/c10/core/ScalarType.h").write_text("#error We need GCC 99. Sorry.\n")
    reason = reason_of(configure(libtorch=libtorch))
    assert "cannot compile the headers of torch 2.99.0 (We need GCC 99). Set CXX" in reason


def test_old_torch(configure, tmp_path):
    libtorch = mock_libtorch(tmp_path / "libtorch", "2.5.1")
    assert "torch 2.6 or newer is needed" in reason_of(configure(libtorch=libtorch))


def test_a_wrong_libtorch_root_is_not_replaced_by_another_torch(configure, tmp_path):
    assert f"Libtorch_ROOT is {tmp_path}" in reason_of(configure(libtorch=tmp_path))


def test_condas_torch_is_taken_from_its_environment_and_not_through_its_links(configure, tmp_path):
    environment = mock_libtorch(tmp_path / "conda", "2.5.1")
    package = mock_libtorch(environment / "lib/python3.13/site-packages/torch", "2.5.1")
    (package / "lib/libtorch_cpu.so").unlink()
    (package / "lib/libtorch_cpu.so").symlink_to(environment / "lib/libtorch_cpu.so")
    reason = reason_of(configure(libtorch=package / "../torch"))
    assert reason.endswith(f"but {environment} has 2.5.1.")


def test_no_torch(configure):
    result = configure("-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON", libtorch=None)
    assert reason_of(result).startswith("No torch was found")


@pytest.mark.parametrize(
    "setting",
    ["CMAKE_PREFIX_PATH={}", "CMAKE_PREFIX_PATH={}/share/cmake", "Torch_DIR={}/share/cmake/Torch"],
)
def test_torch_is_found_in_the_customary_ways_without_python(configure, setting):
    options = ["-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON", f"-D{setting.format(TORCH)}"]
    result = configure(*options, libtorch=None, ENCODING_OPS_CUDA="OFF")
    assert result.returncode == 0, result.stderr
    assert f" in {torch_prefix()}\n" in result.stdout
