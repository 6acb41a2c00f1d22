"""The changes to a project's file that the parser or TorchScript must find in its text.

None adds or removes a line, and none reaches the disk.
"""

import ast
import io
import itertools
import re
import tokenize

from encoding_ops.compat._imported_names import ImportedNames
from encoding_ops.compat._restored.rows import Default, Row


def lines_of(text: str) -> list[str]:
    # str.splitlines would also break at form feeds, which Python does not count.
    return io.StringIO(text).readlines()


def rename_async(text: str) -> str:
    """``.cuda(async=True)`` stopped parsing when Python 3.7 reserved the word."""
    lines = lines_of(text)
    try:
        tokens = list(tokenize.generate_tokens(io.StringIO(text).readline))
    except (tokenize.TokenError, SyntaxError):
        return text  # the parser has the better message
    for word, following in reversed(list(itertools.pairwise(tokens))):
        if (word.string, following.string) == ("async", "="):
            (number, start), (_, end) = word.start, word.end
            line = lines[number - 1]
            lines[number - 1] = f"{line[:start]}non_blocking{line[end:]}"
    return "".join(lines)


def spell_out_defaults(text: str, tree: ast.Module, names: ImportedNames, rows: list[Row]) -> str:
    """The text for TorchScript, which passes each old default by keyword."""
    defaults = {row.name: row for row in rows if isinstance(row, Default)}
    if not any(row.name in text for row in defaults.values()):
        return text
    data = text.encode()  # a node's columns count bytes
    line_starts = [0, *itertools.accumulate(map(len, data.splitlines(keepends=True)))]

    def end_of(node: ast.expr | ast.keyword) -> int:
        return line_starts[(node.end_lineno or 1) - 1] + (node.end_col_offset or 0)

    insertions: dict[int, str] = {}
    for call in ast.walk(tree):
        # A name that is imported on its own is bound to our function, which TorchScript finds.
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute):
            continue
        row = defaults.get(call.func.attr)
        if row and names.is_imported_as(call.func.value, row.owner) and (old := row.old_in(call)):
            closing = end_of(call) - 1
            last = max([*map(end_of, call.args), *map(end_of, call.keywords)])
            has_comma = b"," in re.sub(rb"#.*", b"", data[last:closing])
            insertions[closing] = f"{'' if has_comma else ', '}align_corners={old}"
    for position, insertion in sorted(insertions.items(), reverse=True):
        data = data[:position] + insertion.encode() + data[position:]
    return data.decode()
