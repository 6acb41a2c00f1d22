"""Infers the scales of a feature pyramid from sizes. It is scriptable."""

from torch import Tensor


def scale_of_map(map: Tensor, image_shapes: list[tuple[int, int]], earlier: float | None) -> float:
    """Padding makes a map look finer than it is, but along that axis and in that call only.

    So this is the first guess at which the map covers the whole image. An ``earlier`` call's guess
    goes first, and then the finer of those that the two axes give.
    """
    height, width = 0, 0
    for shape in image_shapes:
        height, width = max(height, shape[0]), max(width, shape[1])
    rows, columns = map.size(-2), map.size(-1)
    by_height = _nearest_power_of_two(rows * rows, height * height)
    by_width = _nearest_power_of_two(columns * columns, width * width)
    usual = by_height if earlier is None else earlier
    if by_height == usual and by_width == usual:
        return usual
    guesses = [max(by_height, by_width), min(by_height, by_width)]
    for scale in guesses if earlier is None else [earlier] + guesses:  # noqa: RUF005 (TorchScript)
        # A stride may round a side down.
        if rows + 1 > height * scale and columns + 1 > width * scale:
            return scale
    return usual


def scales_of_pyramid(maps: list[Tensor], first_scale: float) -> list[float]:
    """The maps share their padding, so each one's diagonal is compared with the one before."""
    squares = [map.size(-2) * map.size(-2) + map.size(-1) * map.size(-1) for map in maps]
    scales = [first_scale]
    for level in range(1, len(maps)):
        scales.append(scales[-1] * _nearest_power_of_two(squares[level], squares[level - 1]))
    return scales


def _nearest_power_of_two(above: int, below: int) -> float:
    """To the ratio of two lengths, from their squares."""
    if above < 1 or below < 1:
        raise ValueError(
            "MultiScaleRoIAlign: expected x and image_shapes to be at least 1 pixel a side, got 0"
        )
    # Comparing integers, unlike taking a logarithm, leaves the sizes of a compiled graph dynamic.
    power = 1.0
    while 2 * above <= below:
        above, power = 4 * above, power / 2
    while above > 2 * below:
        below, power = 4 * below, power * 2
    return power
