"""The installed CMake package and headers, as an outside project meets them."""

import pytest

import encoding_ops
from installations import (
    ABI,
    CXX,
    TORCH,
    TORCH_MINOR,
    assert_client_works,
    configure_client,
    mock_libtorch,
    torch_prefix,
)
from support import failure_of, run

PREFIX = encoding_ops.cmake_prefix_path()
BUILT_FOR = encoding_ops.build_info()["torch"]


def test_one_target_is_all_that_a_program_needs(tmp_path):
    assert_client_works(tmp_path, f"-DCMAKE_PREFIX_PATH={PREFIX}")
    needs_cuda = "libtorch_cuda.so" in run("readelf", "--dynamic", tmp_path / "client")
    assert needs_cuda == (TORCH / "lib/libtorch_cuda.so").exists()


@pytest.mark.parametrize(("version", "abi"), [("2.99.0", ABI), (f"{TORCH_MINOR}.0", 1 - ABI)])
def test_package_refuses_another_torch(tmp_path, version, abi):
    libtorch = mock_libtorch(tmp_path / "libtorch", version, abi)
    result = configure_client(tmp_path / "build", f"-DCMAKE_PREFIX_PATH={PREFIX};{libtorch}")
    assert result.returncode != 0
    assert f"built for torch {BUILT_FOR} (C++11 ABI {ABI})" in result.stderr
    assert f"has torch {version} (C++11 ABI {abi}). Set Libtorch_ROOT" in result.stderr


def compile_error(libtorch, abi):
    flags = ["-std=c++20", "-fsyntax-only", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"]
    folders = [PREFIX, libtorch]
    includes = [f"-I{folder}/include" for folder in folders]
    return failure_of(CXX, *flags, *includes, "-xc++", f"{PREFIX}/include/encoding_ops/export.h")


def test_header_refuses_another_torch(tmp_path):
    error = compile_error(mock_libtorch(tmp_path, "2.99.0"), ABI)
    assert f"built for torch {BUILT_FOR}, but these are the headers of torch 2.99.0" in error


def test_header_refuses_another_abi():
    assert f"Compile with -D_GLIBCXX_USE_CXX11_ABI={ABI}" in compile_error(torch_prefix(), 1 - ABI)
