"""``torch._six``, which bridged Python 2 and 3."""

import math
from collections import abc

PY2, PY3 = False, True
container_abcs = abc
inf, nan = math.inf, math.nan
int_classes = int
string_classes = str, bytes
