"""The fenced blocks of the manual's pages, and how a test takes one and runs it."""

import ast
import os
import re
import shlex
import sys
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from support import ROOT, run

FENCED = re.compile(r"^ *(```+|~~~+)(\S*)[^\n]*\n(.*?)^ *\1", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    page: str
    number: int
    language: str
    code: str

    def __str__(self):
        return f"{self.page}-{self.number}"


def _blocks_of(path):
    page = path.relative_to(ROOT).as_posix().removeprefix("docs/")
    for number, (_, language, code) in enumerate(FENCED.findall(path.read_text())):
        yield Block(page, number, language, textwrap.dedent(code))


PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCKS = [block for path in PAGES for block in _blocks_of(path)]


def programs_of(python_blocks):
    """Each block is a program, except that those of one tutorial continue each other."""
    programs = {}
    for block in python_blocks:
        key = block.page if block.page.startswith("tutorials/") else block
        so_far = programs.get(key, replace(block, code=""))
        programs[key] = replace(so_far, code=so_far.code + block.code)
    return list(programs.values())


def block_with(page, phrase):
    found = [block for block in BLOCKS if block.page == page and phrase in block.code]
    assert len(found) == 1, f"{len(found)} blocks of {page} hold {phrase!r}"
    return found[0]


def runs_sample(page, phrase, argument="code"):
    """Passes a test the code of the one block on that page that holds the phrase."""
    block = block_with(page, phrase)
    return pytest.mark.parametrize(argument, [block.code], ids=[str(block)])


def blocks_that_tests_take():
    """Read from the sources, so that it does not depend on which tests were selected."""
    sources = (path.read_text() for path in ROOT.glob("py_tests/**/test_*.py"))
    calls = (call for source in sources for call in re.findall(r"(?m)^@runs_sample(.*)", source))
    return {block_with(*ast.literal_eval(call)[:2]) for call in calls}


def commands_of(code):
    """Each command of a shell script as its words."""
    lines = code.replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def activated(python=sys.executable):
    """The variables that activate that interpreter's environment."""
    programs = Path(python).parent
    return {"PATH": f"{programs}:{os.environ['PATH']}", "VIRTUAL_ENV": programs.parent}


def run_shell(code, **keywords):
    return run("bash", "-euo", "pipefail", "-c", code, **activated() | keywords)


def run_in_checkout(code, folder, **environment):
    """In a folder that stands for the repository after scripts/setup, and takes what is written."""
    for name in ("examples", "server"):
        (folder / name).symlink_to(ROOT / name)
    return run_shell(code.replace(".venv/bin/", ""), cwd=folder, **environment)
