"""The old projects' signatures, over our operators.

Results are contiguous, as the originals' were, because their callers use ``view``.
Pickled models name these classes by their module, so none may move or be renamed.
"""
