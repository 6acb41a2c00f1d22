"""The compiled library and the package around it."""

import re
import shutil
from pathlib import Path

import pytest
import torch

import encoding_ops
from operator_table import FAMILIES, OPERATORS, PUBLIC, SAMPLES
from support import ROOT, run, run_python

# A size that depends on values has no Meta kernel. Under fake tensors these operators decompose.
DATA_DEPENDENT = {sample.name for sample in SAMPLES if sample.data_dependent}


@pytest.mark.parametrize("key", ["CPU", "CUDA", "Meta", "Autograd", "AutocastCPU", "AutocastCUDA"])
def test_every_operator_has_the_key(key):
    assert OPERATORS
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    lacking = {name for name in OPERATORS if not has_kernel(f"encoding::{name}", key)}
    assert lacking == (DATA_DEPENDENT if key == "Meta" else set())


def test_every_public_operator_is_tested_wrapped_and_declared():
    assert {sample.public_name for sample in SAMPLES} == PUBLIC
    headers = "".join(path.read_text() for path in ROOT.glob("ops/include/*/*.h"))
    for name in PUBLIC:
        assert name in encoding_ops.functional.__all__
        assert f" {name}(" in headers


def test_kernels_include_no_torch_header():
    sources = [path for path in ROOT.glob("kernels/*/**/*") if path.is_file()]
    assert sources
    include = re.compile(r'#include\s*[<"](torch|ATen|c10|ops)/')
    assert [path for path in sources if include.search(path.read_text())] == []


def test_links_neither_python_nor_cuda():
    dynamic_section = run("readelf", "--dynamic", encoding_ops.library_path())
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic_section)
    assert "libtorch_cpu.so" in needed
    assert [name for name in needed if re.search("python|cuda|omp", name)] == []


def test_needs_no_symbol_of_torch_distributed():
    symbols = run("nm", "--dynamic", "--demangle", "--undefined-only", encoding_ops.library_path())
    assert re.findall(r"(\w) .*c10d::(\w+)", symbols) == [("w", "resolve_process_group")]


def test_package_needs_nothing_of_torch_distributed():
    code = """
import types, torch, torch.fx, sys
absent = types.SimpleNamespace(is_available=lambda: False, ProcessGroup=type("Stub", (), {}))
sys.modules["torch.distributed"] = torch.distributed = absent
import encoding_ops
model = encoding_ops.convert_sync_batchnorm(torch.nn.BatchNorm1d(1))
x = torch.tensor([[1.0], [3.0]])
y = torch.ops.encoding.syncbn_forward(x, None, None, None, None, group="default")
print(model.process_group, model(x).round().tolist() == y.round().tolist() == [[-1], [1]])
"""
    assert run_python("-c", code).split() == ["None", "True"]


@pytest.mark.cuda
def test_first_calls_stay_in_a_green_context():
    pytest.importorskip("torch.cuda.green_contexts")
    code = """
import torch
from torch.cuda.green_contexts import GreenContext
from every_operator import EveryOperator, random_inputs
model, inputs = EveryOperator().float().cuda(), random_inputs(device="cuda")
inputs = [tensor.float() for tensor in inputs.values()]
context = GreenContext.create(num_sms=16, device_id=0)
context.set_context()
inside = model(*inputs)
torch.cuda.synchronize()
context.pop_context()
torch.testing.assert_close(inside, model(*inputs))
print("same")
"""
    assert run_python("-c", code, cwd=ROOT / "py_tests").split() == ["same"]


def test_holds_exactly_the_gpu_code_that_it_reports():
    reported = set(encoding_ops.build_info()["cuda_architectures"])
    if not reported:
        assert ".nv_fatbin" not in run("readelf", "--sections", encoding_ops.library_path())
        return
    of_triton = Path(torch.__file__).parents[1] / "triton/backends/nvidia/bin"
    cuobjdump = shutil.which("cuobjdump") or shutil.which("cuobjdump", path=of_triton)
    if cuobjdump is None:
        pytest.skip("there is no cuobjdump")
    library = Path(encoding_ops.library_path())
    kernels = next(library.parents[2].glob("libencoding_kernels-*.so"), library)  # a release's
    files = run(cuobjdump, "--list-elf", "--list-ptx", kernels)
    kinds = {"cubin": "sm", "ptx": "compute"}
    held = {f"{kinds[kind]}_{n}" for n, kind in re.findall(r"sm_(\w+)\.(cubin|ptx)", files)}
    assert held == reported


@pytest.mark.parametrize("threads", [1, 3])
def test_cpu_kernels_run_on_as_many_of_torchs_threads_as_it_allows(threads):
    code = f"""
import os, torch, encoding_ops
torch.set_num_threads(1)
x = torch.ones(8, 64, 4096)
torch.set_num_threads({threads})
counts = [len(os.listdir("/proc/self/task"))]
for work in (torch.ops.encoding.moments, torch.exp):
    work(x)
    counts.append(len(os.listdir("/proc/self/task")))
print(counts[1] - counts[0], counts[2] - counts[1])
"""
    started_by_us, started_by_torch_afterwards = map(int, run_python("-c", code).split())
    assert (started_by_us, started_by_torch_afterwards) == (threads - 1, 0)


def test_build_info():
    info = encoding_ops.build_info()
    assert torch.__version__.startswith(info["torch"])
    assert info["cxx11_abi"] == torch.compiled_with_cxx11_abi()
    assert info["version"] == encoding_ops.__version__


@pytest.mark.parametrize("family", FAMILIES)
def test_portable_paths(device, family):
    """Baseline vectors on the CPU. On the GPU, little shared memory, no cooperative launch and no
    tensor cores."""
    folder = ROOT / "py_tests/families" / family
    selection = "portable and cuda" if device == "cuda" else "portable and not cuda"
    output = run_python(
        "-m", "pytest", "-q", "-m", selection, folder, cwd=ROOT, ENCODING_OPS_PORTABLE="1"
    )
    assert re.search(r"\d+ passed", output)
