"""The manual's code, pictures and docstrings. A block that no test runs fails the first test."""

import argparse
import functools
import inspect
import re
import runpy
import shlex
import sys

import pytest
import skimage.io
import torch

from doc_samples import (
    BLOCKS,
    block_with,
    blocks_that_tests_take,
    commands_of,
    programs_of,
    run_in_checkout,
    run_shell,
    runs_sample,
)
from encoding_ops import functional
from interfaces import schemas
from served_models import needs_server
from server_process import PROGRAM, serving
from support import ROOT, needs_torchscript, run, run_python
from through_onnx import needs_exporter

CI_COMMANDS = (ROOT / ".ci/run").read_text()
# compat/test_compat_docs.py runs this page as one script.
OWN_BLOCKS = [block for block in BLOCKS if block.page != "tutorials/old-repository.md"]
PYTHON = [block for block in OWN_BLOCKS if block.language == "python"]
PROGRAMS = programs_of(PYTHON)
SCHEMAS = [b for b in OWN_BLOCKS if not b.language and re.match(r"\w+\(", b.code)]
TREES = [b for b in OWN_BLOCKS if not b.language and re.match(r"\S+/\s", b.code)]
TEST_RUNS = [b for b in OWN_BLOCKS if re.fullmatch(r"(scripts/test .*\n)+", b.code)]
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
    others = [b.code for b in OWN_BLOCKS if b not in covered and not is_run_by_ci(b)]
    assert others == [], "write a test for each with @runs_sample"


@pytest.fixture(scope="module")
def outcome_of(tmp_path_factory):
    """Runs a Python program, once, and gives the folder that it ran in and what it printed."""

    @functools.cache
    def run_program(program):
        folder = tmp_path_factory.mktemp("sample")
        output = run_python("-c", f"{program.code}\nprint('ran')", cwd=folder)
        assert output.endswith("ran\n")
        return folder, output.removesuffix("ran\n")

    return run_program


@pytest.fixture
def norm_script(outcome_of):
    folder, _ = outcome_of(block_with("serving.md", 'save("norm.pt")'))
    return folder / "norm.pt"


def needs_of(block):
    return [needs_torchscript] * only_scripts(block) + [needs_exporter] * ("onnx." in block.code)


@pytest.mark.parametrize(
    "program", [pytest.param(p, id=str(p), marks=needs_of(p)) for p in PROGRAMS]
)
def test_python(program, outcome_of):
    outcome_of(program)


@pytest.mark.parametrize("name", functional.__all__)
def test_docstring_describes_each_argument(name):
    function = getattr(functional, name)
    arguments = re.search(r"(?s)\nArgs:\n(.*?)\n\nReturns:\n", inspect.getdoc(function))[1]
    assert re.findall(r"(?m)^    (\w+): ", arguments) == list(
        inspect.signature(function).parameters
    )


@runs_sample("CONTRIBUTING.md", "draw_pictures.py")
def test_pictures_are_those_that_the_script_draws(code, tmp_path):
    """Up to compression and the rendering of text, which change with Pillow's release."""
    run_in_checkout(code, tmp_path)
    drawn, committed = (
        {path.name: torch.tensor(skimage.io.imread(path)) for path in root.glob("docs/pictures/*")}
        for root in (tmp_path, ROOT)
    )
    assert drawn.keys() == committed.keys()
    for name, picture in drawn.items():
        assert (picture.float() - committed[name]).abs().mean() < 5, name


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


@needs_torchscript
@runs_sample("tutorials/deploy-to-cpp.md", "int main", "cpp")
@runs_sample("tutorials/deploy-to-cpp.md", "add_executable", "cmake")
@runs_sample("tutorials/deploy-to-cpp.md", "cmake --build", "commands")
@runs_sample("operators.md", "find_package", "cmake_excerpt")
def test_deploying_to_cpp(cpp, cmake, commands, cmake_excerpt, outcome_of):
    assert cmake_excerpt in cmake
    (tutorial,) = (p for p in PROGRAMS if p.page == "tutorials/deploy-to-cpp.md")
    folder, printed = outcome_of(tutorial)
    (folder / "main.cpp").write_text(cpp)
    (folder / "CMakeLists.txt").write_text(cmake)
    (expected,) = logits_in(printed)
    from_package, from_script = logits_in(run_shell(commands, cwd=folder))
    assert len(expected) == 3
    assert from_package == pytest.approx(expected, abs=1e-5)
    assert from_script == pytest.approx(expected, abs=1e-5)


def logits_in(output):
    return [list(map(float, line.split())) for line in re.findall(r"(?m)^logits: (.*)", output)]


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
