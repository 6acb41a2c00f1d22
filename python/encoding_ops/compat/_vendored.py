"""What the user's own copy of an old project is. Its files are parsed, never run."""

import ast
import functools
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

from encoding_ops.compat._generations import NEWEST, Generation
from encoding_ops.compat._project import contents_of, files_in

# The first of these that a copy defines tells its generation.
_TELLTALE_FUNCTIONS: dict[str, Generation] = {
    "normalization": "fastfcn",
    "scaledL2": "0.4",
    "batchnormtrain": "0.5",
}
_SOURCE_OR_REQUIREMENTS = re.compile(r".*\.py|(requirements|environment).*\.(txt|ya?ml)")
# A pinned release, or the function that 0.5 renamed.
_NEEDS_0_4 = re.compile(
    rb"torch[-_]encoding *[=<~]= *0\.[1-4]\b|encoding\.functions(\.| import [\w, (]*)\bscaledL2\b"
)


def is_pytorch_encoding(folders: Iterable[str]) -> bool:
    return any(Path(folder, "nn", "syncbn.py").is_file() for folder in folders)


def generation_in(folders: Iterable[str]) -> Generation | None:
    """The generation of the ``encoding`` package in these folders, if they tell it."""
    paths = [path for folder in folders for path in Path(folder).glob("functions/*.py")]
    nodes = [node for path in paths for node in statements_in(path)]
    names = {name for node in nodes for name in names_bound_by(node)}
    if "syncbatchnorm" in names:
        return "1.0" if any(map(_is_syncbatchnorm_with_one_result, nodes)) else NEWEST
    return next((found for name, found in _TELLTALE_FUNCTIONS.items() if name in names), None)


@functools.cache  # each module of `encoding` asks, and this reads the whole project
def generation_needed_by(project: Path) -> Generation | None:
    """For a project with no copy. Under any other, a checkpoint of 0.4 computes something else."""
    files = (file for file in files_in(project) if _SOURCE_OR_REQUIREMENTS.fullmatch(file.name))
    return "0.4" if any(_NEEDS_0_4.search(contents_of(file)) for file in files) else None


def has_old_style_function(path: str, name: str) -> bool:
    """Whether the file has an autograd function of this name that is meant to be instantiated."""
    return any(
        isinstance(node, ast.ClassDef) and node.name == name and methods_of(node, "__init__")
        for node in statements_in(Path(path))
    )


def statements_in(path: Path) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings():  # old docstrings are full of invalid escapes
            warnings.simplefilter("ignore")
            return ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []


def names_bound_by(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Assign):
        return [target.id for target in node.targets if isinstance(target, ast.Name)]
    if isinstance(node, ast.ImportFrom):
        return [alias.asname or alias.name for alias in node.names]
    return []


def methods_of(node: ast.ClassDef, name: str) -> list[ast.FunctionDef]:
    return [item for item in node.body if isinstance(item, ast.FunctionDef) and item.name == name]


def _is_syncbatchnorm_with_one_result(node: ast.stmt) -> bool:
    if not isinstance(node, ast.FunctionDef | ast.ClassDef):
        return False
    if node.name.strip("_") != "syncbatchnorm":
        return False
    functions = methods_of(node, "forward") if isinstance(node, ast.ClassDef) else [node]
    results = [
        item.value
        for function in functions
        for item in ast.walk(function)
        if isinstance(item, ast.Return)
    ]
    return bool(results) and not any(isinstance(result, ast.Tuple) for result in results)
