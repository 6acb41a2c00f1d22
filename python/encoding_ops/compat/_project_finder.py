"""Imports the project's own files through the rewriter."""

import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from encoding_ops.compat import _hook, _vendored
from encoding_ops.compat._project import Project
from encoding_ops.compat._rewriter import compile_restored


def install(project: Project) -> None:
    _hook.FINDER.project = project
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _ProjectFinder(project))


def code_of(path: str, project: Project) -> CodeType:
    """With no cache: plain Python must not find our bytecode, and its own is not rewritten."""
    source = Path(path).read_bytes()
    if project.owns(path):
        return compile_restored(source, path, project.written_for(path))
    return compile(source, path, "exec", dont_inherit=True)


class _ProjectLoader(SourceFileLoader):
    def __init__(self, fullname: str, path: str, project: Project) -> None:
        super().__init__(fullname, path)
        self._project = project

    def get_code(self, fullname: str) -> CodeType:
        return code_of(self.path, self._project)


class _ProjectFinder(MetaPathFinder):
    def __init__(self, project: Project) -> None:
        self.project = project

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        root = self.project.root
        # Its scripts lie in subfolders, and count on the installation that no longer builds.
        if fullname == "encoding" and _vendored.is_pytorch_encoding([str(root / "encoding")]):
            path = [str(root)]
        spec = _hook.first_spec(sys.meta_path[sys.meta_path.index(self) + 1 :], fullname, path)
        if spec is None or spec.origin is None or not self.project.owns(spec.origin):
            return spec
        if fullname == "pycocotools" and _is_unbuilt_pycocotools(Path(spec.origin).parent):
            return self._installed_pycocotools(spec.origin)
        if type(spec.loader) is SourceFileLoader:
            spec.loader = _ProjectLoader(fullname, spec.origin, self.project)
        return spec

    def _installed_pycocotools(self, unbuilt: str) -> ModuleSpec:
        others = [folder for folder in sys.path if not self.project.owns(folder)]
        if spec := PathFinder.find_spec("pycocotools", others):
            return spec
        raise ModuleNotFoundError(
            f"The copy of pycocotools at {unbuilt!r} is not built, and no other is installed. "
            "Run: pip install pycocotools",
            name="pycocotools",
        )


def _is_unbuilt_pycocotools(folder: Path) -> bool:
    return (folder / "_mask.pyx").exists() and not PathFinder.find_spec("_mask", [str(folder)])
