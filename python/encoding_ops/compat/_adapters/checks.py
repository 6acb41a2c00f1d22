"""For the arguments that an adapter uses itself. The operators check all others."""

from torch import Tensor


def check_shape(caller: str, name: str, tensor: Tensor, expected: list[int]) -> None:
    """A size of -1 stands for any."""
    sizes = list(tensor.shape)
    if len(sizes) != len(expected) or any(
        wanted not in (-1, size) for size, wanted in zip(sizes, expected, strict=True)
    ):
        shape = ", ".join("*" if size == -1 else str(size) for size in expected)
        raise RuntimeError(f"{caller}: expected {name} to be of shape [{shape}], got {sizes}")


def fill(caller: str, **targets_and_results: tuple[Tensor, Tensor]) -> None:
    """Copies results into the tensors that the caller has allocated, once all of them fit."""
    for name, (target, result) in targets_and_results.items():
        check_shape(caller, name, target, list(result.shape))
    for target, result in targets_and_results.values():
        target.copy_(result)
