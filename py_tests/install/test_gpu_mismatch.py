"""A GPU or a driver that cannot run the build gives an error with the remedy."""

import re

import pytest
import torch

from installations import NVCC, PROGRAMS, mock_driver, needs_nvcc
from support import ROOT, failure_of, run

pytestmark = needs_nvcc
NO_KERNEL_IMAGE, UNSUPPORTED_PTX, OUT_OF_MEMORY = 209, 222, 2


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """A program with machine code for sm_75 and nothing else."""
    program = tmp_path_factory.mktemp("launch") / "launch"
    sources = [PROGRAMS / "launch.cu", ROOT / "kernels/core/errors_cuda.cu"]
    code = ["-gencode=arch=compute_75,code=sm_75", '-DENCODING_OPS_ARCHITECTURES="sm_75"']
    run(NVCC, "-std=c++20", f"-I{ROOT}", *code, *sources, "-o", program)
    return program


@pytest.fixture(scope="module")
def toolkit():
    return re.search(r"release (\d+\.\d+)", run(NVCC, "--version"))[1]


@pytest.mark.cuda
def test_real_gpu_without_code(launch):
    major, minor = torch.cuda.get_device_capability()
    if (major, minor) == (7, 5):
        pytest.skip("the program has code for this GPU")
    error = failure_of(launch)
    assert f"no code for cuda:0 ({torch.cuda.get_device_name()})" in error
    assert f"for sm_75. Build it again with TORCH_CUDA_ARCH_LIST={major}.{minor}" in error


def test_old_driver(launch, toolkit, tmp_path):
    assert failure_of(launch, **mock_driver(tmp_path, 11040)) == (
        "encoding-ops cannot use cuda:0 (Tesla V100): its driver supports only CUDA 11.4. "
        f"It was built with CUDA {toolkit} for sm_75. Install a driver for CUDA {toolkit}."
    )


def test_driver_for_cuda_12_can_be_served_by_another_build(launch, tmp_path):
    error = failure_of(launch, **mock_driver(tmp_path, 12020))
    assert error.endswith("or build it again with CUDACXX set to the nvcc of CUDA 12.2.")


def test_gpu_without_code(launch, toolkit, tmp_path):
    error = failure_of(launch, NO_KERNEL_IMAGE, **mock_driver(tmp_path, 13000))
    assert "no code for cuda:0 (Tesla V100), of compute capability 7.0" in error
    assert "for sm_75. Build it again with TORCH_CUDA_ARCH_LIST=7.0" in error
    assert ("the nvcc of CUDA 12" in error) == (not toolkit.startswith("12."))


def test_ptx_that_is_newer_than_the_driver(launch, tmp_path):
    error = failure_of(launch, UNSUPPORTED_PTX, **mock_driver(tmp_path, 12020))
    assert "only PTX, which the driver (CUDA 12.2) does not compile" in error
    assert "TORCH_CUDA_ARCH_LIST=7.0" in error


def test_other_errors_keep_cudas_words(launch):
    assert failure_of(launch, OUT_OF_MEMORY) == "encoding-ops: CUDA failed to act: out of memory"
