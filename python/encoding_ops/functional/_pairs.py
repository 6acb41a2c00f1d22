"""Settings that are one integer, or (height, width)."""

Pair = int | tuple[int, int] | list[int]


def as_list(pair: Pair) -> list[int]:
    if isinstance(pair, int):
        return [pair, pair]
    if isinstance(pair, list):
        return pair
    return list(pair)


def height_and_width(caller: str, output_size: Pair) -> tuple[int, int]:
    size = as_list(output_size)
    if len(size) != 2:
        raise ValueError(f"{caller}: expected output_size to be one integer or two, got {size}")
    return size[0], size[1]
