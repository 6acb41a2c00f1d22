"""One row per operator and mode, from each families/FAMILY/FAMILY_table.py.

test_operators.py and properties/ run every shared check on each row.
"""

from importlib import import_module

import torch

import encoding_ops  # noqa: F401 (it registers the operators)
from support import ROOT

FAMILIES = sorted(path.parent.name for path in ROOT.glob("py_tests/families/*/*_table.py"))
SAMPLES = [sample for family in FAMILIES for sample in import_module(f"{family}_table").SAMPLES]

# What the library has registered, which the rows must cover.
OPERATORS = sorted(
    name.removeprefix("encoding::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("encoding::")
)
PUBLIC = {name for name in OPERATORS if not name.startswith("_")}
