"""Installations and machines for tests to break."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import encoding_ops
from support import attempt, run

PROGRAMS = Path(__file__).parent / "programs"
TORCH = Path(torch.__file__).parent
TORCH_MINOR = re.match(r"\d+\.\d+", torch.__version__)[0]
ABI = int(torch.compiled_with_cxx11_abi())
CXX = os.environ.get("CXX", "c++")
NVCC = shutil.which(os.environ.get("CUDACXX", "nvcc"))
needs_nvcc = pytest.mark.skipif(NVCC is None, reason="there is no nvcc")

# What the developer has set must not steer a build that a test starts.
NO_BUILD_SETTINGS = dict.fromkeys(
    ["ENCODING_OPS_CUDA", "TORCH_CUDA_ARCH_LIST", "CUDAARCHS", "CMAKE_PREFIX_PATH", "Libtorch_ROOT"]
)


class PackageCopy:
    """The package under test, copied as if pip had put it into `site`."""

    def __init__(self, site):
        self.site = site
        self.folder = site / "encoding_ops"
        sources = Path(encoding_ops.__file__).resolve().parent
        self.prefix = self.folder / Path(encoding_ops.cmake_prefix_path()).relative_to(sources)
        shutil.copytree(sources, self.folder, ignore=shutil.ignore_patterns("__pycache__"))

    @property
    def library(self):
        return self.prefix / "lib/libencoding_ops.so"

    @property
    def build_info(self):
        return self.prefix / "lib/build_info.json"

    def claim_built_for(self, **facts):
        self.build_info.write_text(json.dumps(encoding_ops.build_info() | facts))

    def lay_out_as_release_wheel(self, name=f"torch{TORCH_MINOR}-abi{ABI}"):
        """With this torch's build under that name."""
        prefix = self.folder / "builds" / name
        prefix.mkdir(parents=True, exist_ok=True)
        for part in ("include", "lib"):
            (self.prefix / part).rename(prefix / part)
        if self.prefix not in (self.folder, prefix):
            self.prefix.rmdir()
        self.prefix = prefix

    def claim_installed_from(self, origin):
        record = self.site / "encoding_ops-0.1.0.dist-info" / "direct_url.json"
        record.parent.mkdir()
        record.write_text(json.dumps(origin))

    def hide_torch(self):
        (self.site / "torch.py").write_text("raise ModuleNotFoundError('No module named torch')")

    def python(self, *arguments, **environment):
        return attempt(
            sys.executable, *arguments, cwd=self.site, PYTHONPATH=self.site, **environment
        )


def shared_library(path, source, *flags):
    run(CXX, "-shared", "-fPIC", PROGRAMS / source, *flags, "-o", path)
    return path


def mock_driver(folder, version):
    """Returns the environment in which a driver for that CUDA has one Tesla V100."""
    shared_library(folder / "libcuda.so.1", "mock_driver.cpp", f"-DDRIVER_VERSION={version}")
    return {"LD_LIBRARY_PATH": folder}


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def torch_prefix():
    """The folder with torch's include and lib."""
    return TORCH if (TORCH / "include/torch/library.h").exists() else TORCH.parents[3]


def mock_libtorch(folder, version, cxx11_abi=ABI):
    """Enough of a libtorch folder to be found, and to tell its version and ABI."""
    major, minor, _ = version.split(".")
    files = {
        "include/torch/library.h": "",
        "include/torch/csrc/api/include/torch/version.h": f"#define TORCH_VERSION_MAJOR {major}\n"
        f'#define TORCH_VERSION_MINOR {minor}\n#define TORCH_VERSION "{version}"\n',
        "lib/libtorch_cpu.so": "",
        "lib/libc10.so": "_ZN3c105ErrorC1ENSt7__cxx11" if cxx11_abi else "_ZN3c105ErrorC1ESs",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def configure_client(build, *options, **environment):
    """Configures an outside project that has only find_package(EncodingOps) and the one target."""
    return attempt(
        "cmake",
        f"-S{PROGRAMS}",
        f"-B{build}",
        "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--as-needed",
        "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON",
        *options,
        **NO_BUILD_SETTINGS | environment,
    )


def assert_client_works(build, *options):
    configured = configure_client(build, *options)
    assert configured.returncode == 0, configured.stderr
    run("cmake", "--build", build)
    assert run(build / "client", LD_LIBRARY_PATH=None) == "mean 2, gradient 1 3\n"
