"""The import names of the extensions that we replace. docs/old-names.md lists them."""

from encoding_ops.compat._generations import GENERATIONS, Generation

__all__ = ["install"]


def install(*, encoding_generation: Generation | None = None) -> None:
    """Makes the old import names resolve to our operators, so that nothing is compiled.

    Call it before importing the old code. It holds for this process and for those that
    ``multiprocessing`` starts from it. Calling it again is harmless.

    Args:
        encoding_generation: Which PyTorch-Encoding to behave as: "0.4", "0.5", "fastfcn", "1.0" or
            "2021". By default the files of your own ``encoding`` package decide, and without one
            it is the newest. None keeps the choice of an earlier call.

    Raises:
        ValueError: If the generation is unknown.
        RuntimeError: If ``encoding`` has already been imported as another generation.
    """
    if encoding_generation is not None and encoding_generation not in GENERATIONS:
        raise ValueError(
            f"compat.install: expected encoding_generation to be one of {GENERATIONS}, "
            f"got {encoding_generation!r}"
        )
    # Imported here, so that only those who use the adapters pay for them.
    from encoding_ops.compat import _children, _hook

    _hook.FINDER.install(encoding_generation)
    _children.pass_on_the_hook()
