"""The import hook, which serves the modules of the table."""

import ctypes
import importlib
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from encoding_ops.compat import _copies, _table, _vendored
from encoding_ops.compat._adapters import mmengine, parallel
from encoding_ops.compat._generations import NEWEST, Generation
from encoding_ops.compat._project import Project


class _Finder(MetaPathFinder):
    def __init__(self) -> None:
        self.chosen_generation: Generation | None = None
        self.project: Project | None = None  # the one that `run` started
        self._served_generations: set[Generation] = set()

    def install(self, generation: Generation | None) -> None:
        if generation is not None and (others := self._served_generations - {generation}):
            raise RuntimeError(
                f"compat.install: cannot switch to encoding_generation={generation!r}, because "
                f"encoding has been imported as {min(others)!r}. Choose it before that import."
            )
        if self not in sys.meta_path:
            _warn_of_earlier_imports()
            sys.meta_path.insert(0, self)
            if checkpoints := sys.modules.get(mmengine.CHECKPOINT_MODULE):
                mmengine.amend(checkpoints)
        self.chosen_generation = generation or self.chosen_generation

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if copy := self._find_copy(fullname, path):
            return copy
        row = _row_of(fullname)
        if row is None:
            return self._find_unlisted(fullname, path)
        if row in _table.SOURCES and not _has_any(path or [], _table.SOURCES[row]):
            return None
        if row == _table.DCN_V2 and _importing_file() != _table.DCN_V2_FILE:
            return None
        users_own = self._find_elsewhere(fullname, path)
        if users_own is not None and row in _table.OVERLAID:
            return _amended(users_own, _Loader(row).overlay)
        if users_own is not None and _is_namesake(row, users_own):
            return users_own
        if users_own is not None and row == _table.MMCV and not _links(users_own):
            users_own = None
        # A bare folder that happens to be called "encoding" or "rfconv" is not that project.
        is_real = users_own is not None and (users_own.origin or row in _table.FOLDERS)
        if is_real and row in _table.ONLY_IF_MISSING:
            return users_own
        spec = _served(fullname, row)
        if users_own is not None and row in _table.PACKAGES and row != "encoding.lib":
            # What else the user keeps in that folder stays importable.
            spec.submodule_search_locations = list(users_own.submodule_search_locations or [])
        return spec

    def generation_for(self, encoding: str) -> Generation:
        """What the modules of the package of this name are to behave as."""
        folders = sys.modules[encoding].__path__
        generation = self.chosen_generation or _vendored.generation_in(folders)
        if generation is None and self.project is not None:
            generation = _vendored.generation_needed_by(self.project.root)
        generation = generation or NEWEST
        self._served_generations.add(generation)
        return generation

    def _find_copy(self, fullname: str, path: Sequence[str] | None) -> ModuleSpec | None:
        if fullname.rpartition(".")[2] not in _copies.FILE_NAMES:
            return None
        copy = self._find_elsewhere(fullname, path)
        if copy is None or (row := _copies.row_of(copy)) is None:
            return None
        spec = _served(fullname, row)
        spec.submodule_search_locations = copy.submodule_search_locations
        return spec

    def _find_unlisted(self, fullname: str, path: Sequence[str] | None) -> ModuleSpec | None:
        parent, _, child = fullname.rpartition(".")
        if child == "correlation" and parent.rpartition(".")[2].startswith("correlation_package"):
            # FlowNet2's wrapper was copied far and wide. Its old form cannot run, whatever we do
            # about the extension behind it.
            copy = self._find_elsewhere(fullname, path)
            if copy and _vendored.has_old_style_function(copy.origin or "", "CorrelationFunction"):
                return _served(fullname, _table.FLOWNET_CORRELATION)
        elif child == "parallel" and _is_pytorch_encoding(parent):
            users_own = self._find_elsewhere(fullname, path)
            return users_own and _amended(users_own, parallel.amend)
        elif fullname == mmengine.CHECKPOINT_MODULE:
            users_own = self._find_elsewhere(fullname, path)
            return users_own and _amended(users_own, mmengine.amend)
        elif _is_served(sys.modules.get(parent)) and not self._find_elsewhere(fullname, path):
            # With a `name`, `from parent import child` would swap this error for a vague one.
            raise ModuleNotFoundError(_not_provided(sys.modules[parent], child))
        return None

    def _find_elsewhere(self, fullname: str, path: Sequence[str] | None) -> ModuleSpec | None:
        return first_spec([other for other in sys.meta_path if other is not self], fullname, path)


FINDER = _Finder()


def first_spec(
    finders: Sequence[object], fullname: str, path: Sequence[str] | None
) -> ModuleSpec | None:
    specs = (finder.find_spec(fullname, path) for finder in finders if hasattr(finder, "find_spec"))
    return next(filter(None, specs), None)


class _Loader(Loader):
    def __init__(self, row: str) -> None:
        self.row = row

    def exec_module(self, module: ModuleType) -> None:
        # First, because a submodule that came later would overwrite the class of the same name.
        for row in _table.imported_with(self.row):
            importlib.import_module(module.__name__.removesuffix(self.row) + row)
        names = self._names_for(module)
        refuse = _refuse_when_called if self.row == _table.MMCV else _refuse
        vars(module).update(names, __all__=list(names), __getattr__=partial(refuse, module))

    def overlay(self, module: ModuleType) -> None:
        names = self._names_for(module)
        vars(module).update({name: names[name] for name in names.keys() & vars(module).keys()})

    def _names_for(self, module: ModuleType) -> _table.Names:
        prefix = module.__name__.removesuffix(self.row)
        of_encoding = self.row.partition(".")[0] == "encoding"
        generation = FINDER.generation_for(f"{prefix}encoding") if of_encoding else NEWEST
        return _table.modules(generation)[self.row]


class _AmendingLoader(Loader):
    """Runs the user's own file, and then changes what that has defined."""

    def __init__(self, loader: Loader, amend: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._amend = amend

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._amend(module)

    def __getattr__(self, name: str) -> Any:  # noqa: ANN401 (get_source and its kin)
        return getattr(self._loader, name)


def _amended(spec: ModuleSpec, amend: Callable[[ModuleType], None]) -> ModuleSpec:
    if spec.loader is not None:
        spec.loader = _AmendingLoader(spec.loader, amend)
    return spec


def _served(fullname: str, row: str) -> ModuleSpec:
    is_package = row in _table.PACKAGES
    return ModuleSpec(fullname, _Loader(row), origin="encoding_ops.compat", is_package=is_package)


def _is_served(module: object) -> bool:
    # Some modules import things when they are asked for an attribute.
    return type(module) is ModuleType and isinstance(vars(module).get("__loader__"), _Loader)


def _row_of(fullname: str) -> str | None:
    """The table's name for a module, which may also belong to a project inside another package."""
    if fullname in _table.NAMES:
        return fullname
    parts = fullname.split(".")
    # FlowNet2's first layout cannot run anywhere, and was copied under many names.
    if len(parts) >= 3 and (row := ".".join(["networks", *parts[-3:]])) in _table.NAMES:
        return row
    for start in range(1, len(parts) - 1):
        row = ".".join(parts[start:])
        if row not in _table.NAMES or row in _table.FOLDERS:
            continue
        if parts[start] != "encoding" or _is_pytorch_encoding(".".join(parts[: start + 1])):
            return row
    return None


def _is_pytorch_encoding(package: str) -> bool:
    """Many packages have a subpackage called ``encoding``."""
    if package.rpartition(".")[2] != "encoding":
        return False
    return _vendored.is_pytorch_encoding(getattr(sys.modules.get(package), "__path__", []))


def _is_namesake(row: str, users_own: ModuleSpec) -> bool:
    if row == "softsplat":  # even a bare folder, since projects keep their copy in one
        return True
    return row == "inplace_abn.functions" and _copies.is_of_inplace_abn_0(users_own)


def _links(spec: ModuleSpec) -> bool:
    """An extension that was built for another torch has symbols that this one lacks."""
    if not isinstance(spec.loader, ExtensionFileLoader):
        return True
    try:
        ctypes.CDLL(spec.origin)
    except OSError as error:
        warnings.warn(
            f"{spec.name} does not load, so encoding_ops.compat stands in for it: {error}",
            stacklevel=2,
        )
        return False
    return True


def _importing_file() -> str:
    """The name of the innermost file whose top level is running."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((Path(code.co_filename).name for code in codes if code.co_name == "<module>"), "")


def _has_any(folders: Sequence[str], files: list[str]) -> bool:
    return any(Path(folder, file).is_file() for folder in folders for file in files)


def _warn_of_earlier_imports() -> None:
    replaced = _table.NAMES - _table.ONLY_IF_MISSING - _table.SOURCES.keys() - {_table.DCN_V2}
    early = [
        name
        for name, module in sys.modules.copy().items()
        if _row_of(name) in replaced and not _is_served(module)
    ]
    if early:
        warnings.warn(
            f"compat.install: cannot replace {', '.join(early)}, imported before this call",
            stacklevel=4,
        )


def _not_provided(module: ModuleType, name: str) -> str:
    provided = sorted(key for key in vars(module) if key == "__version__" or key[:2] != "__")
    return (
        f"{module.__name__}.{name} is not provided: {module.__name__} is a stand-in from "
        f"encoding_ops.compat, and has only {', '.join(provided)}"
    )


def _refuse(module: ModuleType, name: str) -> NoReturn:
    raise AttributeError(_not_provided(module, name))


def _refuse_when_called(module: ModuleType, name: str) -> Callable[..., NoReturn]:
    if name.startswith("_"):  # tools probe modules for names such as __file__
        _refuse(module, name)

    def missing(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(_not_provided(module, name))

    return missing
