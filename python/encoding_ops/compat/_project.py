"""The project that ``run`` starts: which files are its own, and the torch that they expect."""

import os
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

Version = tuple[int, int]

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_NEVER_OWN = Path(__file__).resolve().parents[1], Path(sysconfig.get_path("stdlib")).resolve()
# Data sets often lie inside a project. Folders of source are neither this deep nor this wide.
_MAX_DEPTH = 5
_MAX_ENTRIES = 300

# Extensions that only one torch could build: the end of a file's path, text in it, and that torch.
_TELLTALES: list[tuple[str, bytes, Version]] = [
    ("build.py", b"torch.utils.ffi", (0, 4)),
    ("correlation_package_pytorch1_0/correlation.py", b"", (1, 0)),
    ("my_package/FilterInterpolation/setup.py", b"", (1, 0)),
    ("model/csrc/ROIAlign.h", b"", (1, 0)),
]


@dataclass(frozen=True)
class Age:
    """The files in ``folder`` were written for this torch."""

    folder: Path
    torch: Version
    telltale: Path | None = None


@dataclass(frozen=True)
class Project:
    root: Path
    ages: tuple[Age, ...]  # inner folders first

    @classmethod
    def at(cls, root: Path, written_for: Version | None = None) -> "Project":
        root = root.resolve()
        return cls(root, (Age(root, written_for),) if written_for else _tell_ages(root))

    def owns(self, file: str) -> bool:
        path = self._locate(file)
        return (
            path.is_relative_to(self.root)
            and _LIBRARY_FOLDERS.isdisjoint(path.relative_to(self.root).parts)
            and not any(map(path.is_relative_to, _NEVER_OWN))
        )

    def written_for(self, file: str) -> Version | None:
        path = self._locate(file)
        return next((age.torch for age in self.ages if path.is_relative_to(age.folder)), None)

    def _locate(self, file: str) -> Path:
        """A link may lead into the project, or from it to a folder that belongs to it."""
        real = Path(file).resolve()
        return real if real.is_relative_to(self.root) else Path(os.path.abspath(file))  # noqa: PTH100


def root_above(folder: Path) -> Path:
    """The repository that holds ``folder``, or else the working folder if that does."""
    folder, working, home = folder.resolve(), Path.cwd(), Path.home().resolve()
    # Many keep their home folder under git.
    candidates = [above for above in (folder, *folder.parents) if not home.is_relative_to(above)]
    return next(filter(_is_repository, candidates), working if working in candidates else folder)


def files_in(root: Path) -> Iterator[Path]:
    """The files in the folders of source."""
    for parent, folders, files in os.walk(root):
        depth = len(Path(parent).relative_to(root).parts)
        is_source = depth == 0 or len(folders) + len(files) <= _MAX_ENTRIES
        inner = folders if is_source and depth < _MAX_DEPTH else []
        folders[:] = sorted(name for name in inner if not _is_foreign(name))
        if is_source:
            yield from (Path(parent, name) for name in sorted(files))


def contents_of(file: Path) -> bytes:
    """Nothing for a file that cannot be read, since it need not be one that the program uses."""
    return file.read_bytes() if file.is_file() and os.access(file, os.R_OK) else b""


def _is_foreign(folder: str) -> bool:
    return folder.startswith(".") or folder in _LIBRARY_FOLDERS


def _is_repository(folder: Path) -> bool:
    """A downloaded archive or a vendored copy has lost its ``.git``, but not its licence."""
    return any(
        (folder / name).exists() for name in (".git", "LICENSE", "LICENSE.md", "LICENSE.txt")
    )


def _tell_ages(root: Path) -> tuple[Age, ...]:
    """An extension dates the repository that holds it, and not a newer project around that."""
    ages: dict[Path, Age] = {}
    for file in files_in(root):
        for ending, text, torch in _TELLTALES:
            if str(file).endswith(f"/{ending}") and text in contents_of(file):
                # The extension's own folder may have a licence too.
                inner = [above for above in file.parents[1:] if above.is_relative_to(root)]
                folder = next(filter(_is_repository, inner), root)
                # A port to a newer torch often leaves the older extensions lying around.
                if folder not in ages or torch > ages[folder].torch:
                    ages[folder] = Age(folder, torch, file)
    return tuple(sorted(ages.values(), key=lambda age: -len(age.folder.parts)))
