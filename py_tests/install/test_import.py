"""Importing the package: where it must work, and what it says where it cannot."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import encoding_ops
from installations import ABI, TORCH_MINOR, shared_library
from support import attempt, run, run_python

USE_AN_OPERATOR = "print(torch.ops.encoding.moments(torch.tensor([[1.0], [3.0]]))[0].item())"


def import_error(package):
    result = package.python("-c", "import encoding_ops")
    assert result.returncode == 1
    assert result.stderr.count("\nImportError: ") == 1
    return result.stderr.partition("\nImportError: ")[2]


def test_eight_imports_at_once_need_no_compiler_and_write_nothing(package, tmp_path):
    (tmp_path / "home").mkdir()
    run("chmod", "-R", "a-w", package.site)
    before = set(tmp_path.rglob("*"))

    def use(_):  # with -B, since root could write bytecode even here
        code = f"import torch, encoding_ops; {USE_AN_OPERATOR}"
        home = tmp_path / "home"
        return package.python("-B", "-c", code, PATH="", HOME=home, TMPDIR=home).stdout

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(use, range(8))) == ["2.0\n"] * 8
    assert set(tmp_path.rglob("*")) == before


def test_import_needs_no_gpu():
    code = f"import torch, encoding_ops; {USE_AN_OPERATOR}"
    assert run_python("-c", code, CUDA_VISIBLE_DEVICES="") == "2.0\n"


def test_import_loads_no_other_large_package():
    code = """
import sys, torch
before = set(sys.modules)
import encoding_ops
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert run_python("-c", code).split() == ["encoding_ops"]


@pytest.mark.cuda
def test_import_and_cpu_operators_create_no_cuda_context():
    code = f"""
import ctypes, torch, encoding_ops
{USE_AN_OPERATOR}
driver, flags, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint(), ctypes.c_int()
for step in (lambda: driver.cuInit(0), lambda: torch.ones(1, device="cuda")):
    step()
    assert driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active)) == 0
    print(active.value)
"""
    assert run_python("-c", code).split() == ["2.0", "0", "1"]


def test_another_minor_version_of_torch_is_refused_with_both_remedies(package):
    package.claim_built_for(torch="2.99.1")
    error = import_error(package)
    assert f"built for torch 2.99.1, but torch {torch.__version__} is installed" in error
    assert f"{sys.executable} -m pip install --force-reinstall --no-deps --no-cache-dir" in error
    assert "pip install 'torch==2.99.*'" in error


def test_another_patch_release_of_torch_is_accepted(package):
    package.claim_built_for(torch=f"{TORCH_MINOR}.99")
    assert package.python("-c", f"import torch, encoding_ops; {USE_AN_OPERATOR}").stdout == "2.0\n"


def test_another_abi_is_refused(package):
    package.claim_built_for(cxx11_abi=1 - ABI)
    error = import_error(package)
    assert f"with C++11 ABI {1 - ABI}" in error
    assert f"torch {torch.__version__} has C++11 ABI {ABI}" in error
    assert "pip install --force-reinstall" in error


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///src/ops", "dir_info": {}}, "file:///src/ops"),
        ({"url": "file:///src/ops", "dir_info": {"editable": True}}, "-e file:///src/ops"),
        ({"url": "file:///a", "vcs_info": {"vcs": "git", "commit_id": "1f"}}, "git+file:///a@1f"),
        ({"url": "file:///ops.tar.gz", "archive_info": {}}, "file:///ops.tar.gz"),
        ({"url": "file:///ops.whl", "archive_info": {}}, "/path/to/the/encoding-ops/source"),
    ],
)
def test_the_remedy_names_the_source_that_was_installed(package, origin, source):
    package.claim_built_for(torch="2.99.1")
    package.claim_installed_from(origin)
    assert f"--no-cache-dir {source}\n" in import_error(package)


def test_a_library_that_does_not_load_gives_the_loaders_reason(package):
    package.library.write_bytes(b"")
    error = import_error(package)
    assert "file too short" in error
    assert "pip install --force-reinstall" in error


def test_a_package_that_was_never_built_says_so(package):
    package.build_info.unlink()
    assert "has no compiled library" in import_error(package)


def test_a_missing_torch_names_the_version_to_install(package):
    package.hide_torch()
    assert f"pip install 'torch=={TORCH_MINOR}.*'" in import_error(package)


def test_only_our_own_command_line_survives_a_failed_import(package):
    package.claim_built_for(torch="2.99.1")
    (package.site / "trainer").mkdir()
    (package.site / "trainer/__init__.py").write_text("import encoding_ops")
    assert "built for torch 2.99.1" in package.python("-m", "trainer", "encoding_ops").stderr
    assert package.python("-mencoding_ops", "--help").returncode == 0


@pytest.mark.parametrize("copy_first", [False, True])
def test_a_second_copy_of_the_library_is_harmless(package, copy_first):
    steps = ["import encoding_ops", f"torch.ops.load_library({str(package.library)!r})"]
    first, second = reversed(steps) if copy_first else steps
    code = f"import torch; {first}; {USE_AN_OPERATOR}; {second}; {USE_AN_OPERATOR}"
    assert run_python("-c", code) == "2.0\n2.0\n"


def test_the_library_itself_refuses_another_torch(tmp_path):
    """For programs that do not load it through the package."""
    code = f"""
import torch
torch.ops.load_library({encoding_ops.library_path()!r})
print(hasattr(torch.ops.encoding, "moments"))
"""
    other_torch = shared_library(tmp_path / "other_torch.so", "other_torch.cpp")
    result = attempt(sys.executable, "-c", code, LD_PRELOAD=other_torch)
    assert result.stdout == "False\n"
    assert f"built for torch {TORCH_MINOR}" in result.stderr
    assert "has loaded torch 2.99" in result.stderr


def test_a_cpu_build_says_so_when_handed_a_cuda_tensor():
    if encoding_ops.build_info()["cuda"] is not None:
        pytest.skip("the library was built with CUDA")
    as_if_on_cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    with pytest.raises(RuntimeError, match=r"moments: .*built without CUDA.*ENCODING_OPS_CUDA=ON"):
        torch.ops.encoding.moments.default.redispatch(as_if_on_cuda, torch.ones(2, 1))
