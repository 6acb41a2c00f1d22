"""``python -m encoding_ops run``: starts a program as Python would, but under the import hook."""

import builtins
import runpy
import sys
from pathlib import Path
from types import ModuleType

# Unless asked not to, Python puts a folder first on the path: for us, the current one.
_HAS_FIRST_FOLDER = not getattr(sys.flags, "safe_path", sys.flags.isolated)


def run_module(name: str, arguments: list[str]) -> None:
    sys.argv = [name, *arguments]
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def run_script(script: str, arguments: list[str]) -> None:
    path = Path(script).absolute()
    sys.argv = [script, *arguments]
    if _HAS_FIRST_FOLDER:
        sys.path[0] = str(path.resolve().parent)
    # runpy cannot make __file__ absolute and leave argv[0] as it was typed.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=str(path), __builtins__=builtins)
    exec(compile(path.read_bytes(), path, "exec"), vars(main))
