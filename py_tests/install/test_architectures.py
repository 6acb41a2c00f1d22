"""Which GPU architectures a build is for. The CMake functions run here without a toolkit."""

import os
import re

import pytest
import torch.utils.cpp_extension

from installations import script
from support import ROOT, attempt

TOOLKITS = {
    "12.4": "50;52;53;60;61;62;70;72;75;80;86;87;89;90",
    "13.0": "75;80;86;87;88;89;90;100;110;103;120;121",
}
ON_ARM = {"CMAKE_SYSTEM_PROCESSOR": "aarch64"}


@pytest.fixture
def choose(tmp_path):
    """Returns the architectures' names, or the error."""
    driver = tmp_path / "choose.cmake"
    driver.write_text(f"""
cmake_minimum_required(VERSION 3.25)
include("{ROOT}/cmake/Diagnostics.cmake")
include("{ROOT}/cmake/CudaArchitectures.cmake")
encoding_ops_choose_architectures(chosen ${{MODE}} "${{SUPPORTED}}")
encoding_ops_name_architectures(names "${{chosen}}")
message("${{names}}")
""")

    def choose(mode="AUTO", toolkit="13.0", gpus=(), visible=None, **variables):
        script(tmp_path / "nvidia-smi", "\n".join(f"echo {gpu}" for gpu in gpus) or "exit 9")
        variables |= {"MODE": mode, "SUPPORTED": TOOLKITS[toolkit], "ENCODING_OPS_TOOLKIT": toolkit}
        options = [f"-D{name}={value}" for name, value in variables.items()]
        path = f"{tmp_path}:{os.environ['PATH']}"
        result = attempt("cmake", *options, "-P", driver, PATH=path, CUDA_VISIBLE_DEVICES=visible)
        if result.returncode == 0:
            return result.stderr.splitlines()[-1]
        return re.search(r"^ +encoding-ops: (.*)", result.stderr, re.MULTILINE)[1]

    return choose


@pytest.mark.parametrize(
    "text",
    ["8.0;9.0+PTX", "6.1 7.0 8.6+PTX", "9.0a", "Pascal;Volta", "Turing 8.0", "Ampere;Ada;Hopper"],
)
def test_list_means_what_it_means_to_torch(choose, monkeypatch, text):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", text)
    flags = " ".join(torch.utils.cpp_extension._get_cuda_arch_flags())
    chosen = choose(toolkit="12.4", TORCH_CUDA_ARCH_LIST=text)
    assert sorted(chosen.split()) == sorted(re.findall(r",code=(\w+)", flags))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "sm_75 sm_80 sm_90 sm_100 sm_120 compute_120"),
        ({"toolkit": "12.4"}, "sm_60 sm_70 sm_75 sm_80 sm_90 compute_90"),
        (ON_ARM, "sm_75 sm_80 sm_87 sm_90 sm_100 sm_110 sm_120 compute_120"),
        (ON_ARM | {"toolkit": "12.4"}, "sm_60 sm_70 sm_72 sm_75 sm_80 sm_87 sm_90 compute_90"),
        ({"gpus": ["9.0", "8.6", "9.0"]}, "sm_86 compute_86 sm_90 compute_90"),
        ({"gpus": ["9.0"], "visible": ""}, "sm_75 sm_80 sm_90 sm_100 sm_120 compute_120"),
        ({"gpus": ["9.0"], "mode": "PORTABLE"}, "sm_75 sm_80 sm_90 sm_100 sm_120 compute_120"),
        ({"gpus": ["12.0"], "toolkit": "12.4"}, "sm_90 compute_90"),
        ({"gpus": ["6.1", "8.0"]}, "sm_80 compute_80"),
        ({"gpus": ["8.0"], "mode": "NATIVE", "TORCH_CUDA_ARCH_LIST": "9.0"}, "sm_80 compute_80"),
        ({"gpus": ["8.0"], "TORCH_CUDA_ARCH_LIST": "9.0"}, "sm_90"),
        ({"gpus": ["8.0"], "CMAKE_CUDA_ARCHITECTURES": "native"}, "sm_80 compute_80"),
        ({"CMAKE_CUDA_ARCHITECTURES": "90-virtual;75-real"}, "sm_75 compute_90"),
        ({"CMAKE_CUDA_ARCHITECTURES": "80", "TORCH_CUDA_ARCH_LIST": "9.0"}, "sm_80 compute_80"),
        ({"TORCH_CUDA_ARCH_LIST": "Blackwell"}, "sm_100 sm_103 sm_120 sm_121 compute_121"),
        ({"TORCH_CUDA_ARCH_LIST": "Ampere+Tegra+PTX;8.7"}, "sm_87 compute_87"),
    ],
    ids=str,
)
def test_choice(choose, settings, expected):
    assert choose(**settings) == expected


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"mode": "NATIVE"}, "none is visible. Set ENCODING_OPS_CUDA=PORTABLE"),
        ({"gpus": ["7.0"]}, "cannot compile for sm_70, .* the nvcc of CUDA 12"),
        ({"TORCH_CUDA_ARCH_LIST": "6.1;9.0"}, "cannot compile for sm_61, only for 75, 80"),
        ({"TORCH_CUDA_ARCH_LIST": "12.0", "toolkit": "12.4"}, "12.4 cannot compile for sm_120"),
        ({"TORCH_CUDA_ARCH_LIST": "sm_90"}, 'has sm_90, .* like "8.0;9.0\\+PTX"'),
        ({"CMAKE_CUDA_ARCHITECTURES": "9.0"}, 'has 9.0, .* like "80-real;90"'),
    ],
    ids=str,
)
def test_refusal(choose, settings, reason):
    assert re.search(reason, choose(**settings))
