"""Lets the tests run every benchmark in seconds.

A workload passes its sizes through these functions when it draws its data. They change nothing
unless a test has set SHRINK.
"""

SHRINK = False


def capped(size: int, limit_in_tests: int) -> int:
    return min(size, limit_in_tests) if SHRINK else size


def capped_shape(shape: tuple[int, int, int, int], side: int = 16) -> tuple[int, int, int, int]:
    """Keeps the channels. RAFT's pyramid needs 16 pixels a side."""
    batch, channels, height, width = shape
    return capped(batch, 2), channels, capped(height, side), capped(width, side)
