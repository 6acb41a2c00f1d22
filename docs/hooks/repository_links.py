"""A MkDocs hook that makes the links that work in the repository work on the site too.

Pages link by relative path to anything in the repository, but MkDocs knows only docs/. So each file
or folder outside docs/ that a page links to becomes a page, and the link is pointed at that. A link
to nothing is left as it is, for the strict build to report.
"""

import posixpath
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

HOOKS = Path(__file__).resolve().parent
DOCS = HOOKS.parent
ROOT = DOCS.parent
TOP_PAGES = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "changelog.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
}
LANGUAGES = {".cu": "cuda", ".cuh": "cuda", ".h": "cpp", ".txt": "text", "": "bash"}
# Code comes first, so that a formula such as x[c](p) is not taken for a link.
CODE_OR_LINK = re.compile(r"(`+).*?\1|\n\n(?: {4}[^\n]*\n+)+|(?<=\]\()(?P<path>[^)#:\s]+)", re.S)

_origins: dict[str, Path] = {}  # of each page, by its place on the site


def on_files(files: Files, config: MkDocsConfig) -> Files:
    _origins.clear()
    pending = [*TOP_PAGES, *(DOCS / file.src_uri for file in files.documentation_pages())]
    while pending:
        path = pending.pop()
        uri = _uri_of(path)
        if uri in _origins:
            continue
        _origins[uri] = path
        markdown = _markdown_of(path)
        if not _mkdocs_takes(path):
            files.append(File.generated(config, uri, content=markdown))
        pending += (target for target in _targets(markdown, path) if not _mkdocs_takes(target))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    uri = page.file.src_uri

    def redirect(match: re.Match[str]) -> str:
        target = _target(match, _origins[uri])
        if target is None:
            return match[0]
        return posixpath.relpath(_uri_of(target), posixpath.dirname(uri) or ".")

    return CODE_OR_LINK.sub(redirect, markdown)


def _mkdocs_takes(path: Path) -> bool:
    return path.is_relative_to(DOCS) and path.is_file() and path.parent != HOOKS


def _uri_of(path: Path) -> str:
    if _mkdocs_takes(path):
        return path.relative_to(DOCS).as_posix()
    # MkDocs hides names that start with a dot.
    return TOP_PAGES.get(path) or f"source/{path.relative_to(ROOT)}.md".replace("/.", "/dot-")


def _markdown_of(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text()
    if path.is_dir():
        # Only what git tracks, or builds and the examples' outputs would become pages too.
        tracked = subprocess.check_output(["git", "ls-files"], cwd=path, text=True)
        names = sorted({file.split("/")[0] for file in tracked.splitlines()})
        body = "".join(f"- [`{name}`]({name})\n" for name in names)
    else:
        language = LANGUAGES.get(path.suffix, path.suffix[1:])
        text = path.read_text(errors="replace")
        body = f'`````{language} linenums="1"\n{text}\n`````\n'
    return f"---\nsearch: {{exclude: true}}\n---\n# `{path.relative_to(ROOT)}`\n\n{body}"


def _targets(markdown: str, origin: Path) -> Iterator[Path]:
    return filter(None, (_target(match, origin) for match in CODE_OR_LINK.finditer(markdown)))


def _target(match: re.Match[str], origin: Path) -> Path | None:
    """The file or folder of the repository that a link on the page from `origin` leads to."""
    if match["path"] is None:
        return None
    target = ((origin if origin.is_dir() else origin.parent) / match["path"]).resolve()
    return target if target.exists() and ROOT in target.parents else None
