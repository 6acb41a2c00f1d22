"""Starts a script or a module as Python would, for ``python -m encoding_ops run``."""

import builtins
import runpy
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from encoding_ops._command_line import HAS_FIRST_FOLDER
from encoding_ops.compat._project import Project
from encoding_ops.compat._project_finder import code_of


def run_module(name: str, arguments: list[str]) -> None:
    sys.argv = ["-m", *arguments]
    if HAS_FIRST_FOLDER:
        sys.path.insert(0, str(Path.cwd()))
    _new_main()
    # What `python -m` itself calls. runpy's public functions make a __main__ of their own.
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def run_script(script: str, arguments: list[str], project: Project) -> None:
    path = Path(script).absolute()
    sys.argv = [script, *arguments]
    if HAS_FIRST_FOLDER:
        sys.path.insert(0, str(path.resolve().parent))
    _execute(str(path), project, "__main__")


def import_main_in_child(script: str, project: Project) -> None:
    _execute(script, project, "__mp_main__")


def _execute(script: str, project: Project, name: str) -> None:
    namespace = _new_main(name)
    namespace["__file__"] = script
    exec(code_of(script, project), namespace)


def _new_main(name: str = "__main__") -> dict[str, Any]:
    # What children of multiprocessing send back names the main module's classes by the second name.
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType(name)
    vars(main)["__builtins__"] = builtins
    return vars(main)
