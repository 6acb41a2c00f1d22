"""The old projects' signatures, over our operators.

Pickled models name these classes by their module, so none may move or be renamed.
"""
