"""The code in the README and the docs. A block that no test runs fails the first test."""

import argparse
import functools
import json
import re
import runpy
import shlex
import socket
import sys

import pytest
import torch

import encoding_ops
from doc_samples import (
    BLOCKS,
    block_with,
    blocks_that_tests_take,
    commands_of,
    run_in_checkout,
    run_shell,
    runs_sample,
)
from interfaces import schemas
from served_models import needs_server
from server_process import PROGRAM, serving
from support import ROOT, needs_torchscript, run, run_python

CI_COMMANDS = (ROOT / ".ci/run").read_text()
PYTHON = [block for block in BLOCKS if block.language == "python"]
SCHEMAS = [block for block in BLOCKS if not block.language and re.match(r"\w+\(", block.code)]
TREES = [block for block in BLOCKS if not block.language and re.match(r"\S+/\s", block.code)]
TEST_RUNS = [block for block in BLOCKS if re.fullmatch(r"(scripts/test .*\n)+", block.code)]
# They need a registry of images, and Triton. Their pages say that they are untested.
UNTESTED = [block_with("install.md", "FROM nvidia/cuda"), block_with("serving.md", "tritonserver")]


def is_run_by_ci(block):
    """CI may give a command variables and further arguments."""
    return block.language == "sh" and all(
        re.search(rf"(?m)^(\w+=\S+ )*{re.escape(shlex.join(command))}(\s|$)", CI_COMMANDS)
        for command in commands_of(block.code)
    )


def only_scripts(block):
    return "jit." in block.code and "torch.export" not in block.code


def test_every_block_is_run():
    covered = {*PYTHON, *SCHEMAS, *TREES, *TEST_RUNS, *UNTESTED, *blocks_that_tests_take()}
    others = [block.code for block in BLOCKS if block not in covered and not is_run_by_ci(block)]
    assert others == [], "write a test for each with @runs_sample"


@pytest.fixture(scope="module")
def files_from(tmp_path_factory):
    """Runs a Python block, once, and gives the folder that it has written to."""

    @functools.cache
    def run_block(block):
        folder = tmp_path_factory.mktemp("sample")
        assert run_python("-c", f"{block.code}\nprint('ran')", cwd=folder).endswith("ran\n")
        return folder

    return run_block


@pytest.fixture
def norm_script(files_from):
    return files_from(block_with("serving.md", 'save("norm.pt")')) / "norm.pt"


@pytest.fixture
def norm_package(files_from):
    return files_from(block_with("serving.md", "serving.package")) / "norm.pt2"


@pytest.mark.parametrize(
    "block",
    [pytest.param(b, id=str(b), marks=[needs_torchscript] * only_scripts(b)) for b in PYTHON],
)
def test_python(block, files_from):
    files_from(block)


def test_schemas_are_those_of_the_public_operators():
    written = [text for block in SCHEMAS for text in re.split(r"\n(?=\S)", block.code.strip())]
    documented = [str(torch._C.parse_schema(f"encoding::{' '.join(s.split())}")) for s in written]
    assert sorted(documented) == sorted(schema for schema in schemas() if "::_" not in schema)


@pytest.mark.parametrize("block", TREES, ids=str)
def test_folders_of_a_tree_exist(block):
    parents = {-2: ROOT}
    for indent, names in re.findall(r"(?m)^( *)((?:\S+/ )+)", block.code):
        for name in names.split():
            parents[len(indent)] = parents[len(indent) - 2] / name
            assert parents[len(indent)].is_dir()


@pytest.mark.parametrize("block", TEST_RUNS, ids=str)
def test_arguments_for_the_test_script_select_tests(block):
    for _, *arguments in commands_of(block.code):
        assert "::test_" in run_python("-m", "pytest", "--collect-only", "-q", *arguments, cwd=ROOT)


CPP_PROGRAM = """
#include <ATen/ops/ones.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>

int main() {
  const at::Tensor image = at::ones({5, 3, 8, 8});
  SAMPLE
  for (const at::Tensor& norms : {scripted, compiled}) {
    std::cout << norms.square().sum().item<float>() << ' ';
  }
}
"""
CMAKE_PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(Sample LANGUAGES CXX)
add_executable(my_program main.cpp)
"""


@needs_torchscript
@runs_sample("operators.md", "find_package", "cmake")
@runs_sample("serving.md", "AOTIModelPackageLoader", "cpp")
def test_cmake_and_cpp(cmake, cpp, norm_script, norm_package, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(CMAKE_PROJECT + cmake)
    (tmp_path / "main.cpp").write_text(CPP_PROGRAM.replace("SAMPLE", cpp))
    for model in (norm_script, norm_package):
        (tmp_path / model.name).symlink_to(model)
    prefix = f"-DCMAKE_PREFIX_PATH={encoding_ops.cmake_prefix_path()}"
    run("cmake", "-S.", "-Bbuild", prefix, f"-DPython_EXECUTABLE={sys.executable}", cwd=tmp_path)
    run("cmake", "--build", tmp_path / "build")
    assert run(tmp_path / "build/my_program", cwd=tmp_path) == "960 960 "


@needs_server
@needs_torchscript
@runs_sample("serving.md", "curl ")
def test_curl(code, norm_script):
    """On a free port, since the default one may belong to another program."""
    start, query = code.split(" &\n")
    assert start == "build/server/encoding-server --model norm=norm.pt"
    assert re.search(r"--port .*\[8000\]", run(PROGRAM, "--help"))
    with serving({"norm": norm_script}) as server:
        assert query.count("localhost:8000") == 1
        answer = run_shell(query.replace("localhost:8000", server.address), no_proxy="*")
    assert answer == query.splitlines()[-1].removeprefix("# ")


@pytest.mark.slow
@needs_server
@runs_sample("serving.md", "cmake -S server")
def test_building_the_server(code, tmp_path):
    """A test installs nothing as root, so it compares that line with what scripts/setup does."""
    install, build = code.split("\n", 1)
    packages = install.removeprefix("sudo apt-get install ")
    assert f"server_packages=({packages})" in (ROOT / "scripts/setup").read_text()
    run_in_checkout(build, tmp_path)
    assert run(tmp_path / "build/server/encoding-server", "--help").startswith("usage:")


OLD_SCRIPT = """
import json, os, sys
import spatial_correlation_sampler
os.write(1, (json.dumps(sys.argv[1:]) + "\\n").encode())  # in one piece, among the ranks
"""


def arguments_seen_by_old_scripts(code, folder):
    (folder / "experiments").mkdir()
    for script in ("train.py", "experiments/train.py"):
        (folder / script).write_text(OLD_SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    output = run_shell(code, cwd=folder, PET_MASTER_PORT=port)
    return sorted(map(json.loads, output.splitlines()))


@runs_sample("migration.md", "--epochs")
def test_running_old_code(code, tmp_path):
    assert arguments_seen_by_old_scripts(code, tmp_path) == [["--epochs", "80"]] * (1 + 1 + 4)


@runs_sample("migration.md", "--local_rank")
def test_passing_the_local_rank(code, tmp_path):
    expected = [[f"--local_rank={rank}"] for rank in range(4)]
    assert arguments_seen_by_old_scripts(code, tmp_path) == expected


class ArgumentsAcceptedError(Exception):
    pass


@runs_sample("benchmarks.md", "scripts/bench", "operators")
@runs_sample("serving.md", "benchmarks/serving.py", "server")
def test_benchmark_commands_are_accepted(operators, server, monkeypatch):
    """They measure for many minutes and rewrite the saved results, so they go no further here."""
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        raise ArgumentsAcceptedError(parse_args(parser))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    code = (operators + server).replace("scripts/bench", "python benchmarks/run.py")
    for _, program, *arguments in commands_of(code):
        assert (ROOT / program).is_file()
        if arguments:
            monkeypatch.setattr(sys, "argv", [program, *arguments])
            with pytest.raises(ArgumentsAcceptedError):
                runpy.run_path(str(ROOT / program), run_name="__main__")
