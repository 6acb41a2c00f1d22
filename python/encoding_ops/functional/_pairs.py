"""Settings that are one integer, or (height, width)."""

Pair = int | tuple[int, int] | list[int]


def as_list(pair: Pair) -> list[int]:
    if isinstance(pair, int):
        return [pair, pair]
    if isinstance(pair, list):
        return pair
    return list(pair)
