"""What the user's own copy of an old project is. Its files are parsed, never run."""

import ast
import warnings
from collections.abc import Iterable
from pathlib import Path

from encoding_ops.compat._generations import NEWEST, Generation

# The first of these that a copy defines tells its generation.
_TELLTALE_FUNCTIONS: dict[str, Generation] = {
    "normalization": "fastfcn",
    "scaledL2": "0.4",
    "batchnormtrain": "0.5",
}


def is_pytorch_encoding(folders: Iterable[str]) -> bool:
    return any(Path(folder, "nn", "syncbn.py").is_file() for folder in folders)


def generation_in(folders: Iterable[str]) -> Generation:
    """The generation of the ``encoding`` package in these folders, or else the newest."""
    paths = [path for folder in folders for path in Path(folder).glob("functions/*.py")]
    nodes = [node for path in paths for node in _statements(path)]
    names = {name for node in nodes for name in _names_bound_by(node)}
    if "syncbatchnorm" in names:
        return "1.0" if any(map(_is_syncbatchnorm_with_one_result, nodes)) else NEWEST
    return next((found for name, found in _TELLTALE_FUNCTIONS.items() if name in names), NEWEST)


def has_old_style_function(path: str, name: str) -> bool:
    """Whether the file has an autograd function of this name that is meant to be instantiated."""
    return any(
        isinstance(node, ast.ClassDef) and node.name == name and _methods(node, "__init__")
        for node in _statements(Path(path))
    )


def _statements(path: Path) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings():  # old docstrings are full of invalid escapes
            warnings.simplefilter("ignore")
            return ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []


def _names_bound_by(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Assign):
        return [target.id for target in node.targets if isinstance(target, ast.Name)]
    if isinstance(node, ast.ImportFrom):
        return [alias.asname or alias.name for alias in node.names]
    return []


def _methods(node: ast.ClassDef, name: str) -> list[ast.FunctionDef]:
    return [item for item in node.body if isinstance(item, ast.FunctionDef) and item.name == name]


def _is_syncbatchnorm_with_one_result(node: ast.stmt) -> bool:
    if not isinstance(node, ast.FunctionDef | ast.ClassDef):
        return False
    if node.name.strip("_") != "syncbatchnorm":
        return False
    functions = _methods(node, "forward") if isinstance(node, ast.ClassDef) else [node]
    results = [
        item.value
        for function in functions
        for item in ast.walk(function)
        if isinstance(item, ast.Return)
    ]
    return bool(results) and not any(isinstance(result, ast.Tuple) for result in results)
