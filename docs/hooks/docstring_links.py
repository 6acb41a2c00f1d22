"""A Griffe extension that turns the references in docstrings into links of the API reference.

Docstrings are also read in editors and through help(), so they hold no Markdown links. They name a
public function or class by a role, as torch's do, and a page of the manual by its path.
"""

import re
from collections.abc import Iterator

import griffe

PUBLIC_MODULES = ["functional", "nn", "serving", "compat"]
ROLE = re.compile(r":(?:func|class):`(\w+)`")
PAGE = re.compile(r"\bdocs/([\w/]+\.md(?:#[\w-]+)?)")


class DocstringLinks(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        modules = [pkg, *(pkg[name] for name in PUBLIC_MODULES)]
        paths = {name: f"{module.path}.{name}" for module in modules for name in module.exports}

        def link(role: re.Match[str]) -> str:
            return f"[`{role[1]}`][{paths.get(role[1], role[1])}]"  # an unknown one fails the build

        for docstring in _docstrings(pkg):
            docstring.value = PAGE.sub(r"[the manual](../\1)", ROLE.sub(link, docstring.value))


def _docstrings(parent: griffe.Object) -> Iterator[griffe.Docstring]:
    if parent.docstring:
        yield parent.docstring
    for member in parent.members.values():
        if not member.is_alias:
            yield from _docstrings(member)
