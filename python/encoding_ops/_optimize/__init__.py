"""Gives a model that someone else wrote our fused operators. docs/optimize.md says how."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import nn

from encoding_ops._optimize import classes, layers, report, substitutes
from encoding_ops._optimize.planning import meant_for_quantization, plan_for

_Model = TypeVar("_Model", bound=nn.Module)


def optimize(model: _Model) -> _Model:
    """Makes a model use our operators wherever that gives the same results.

    A batch norm, a residual addition and an activation that follow each other become one kernel.
    torchvision's detectors get our RoI pooling and NMS, its RAFT our correlation pyramid, and
    its deformable convolution ours. So does the deformable attention of Hugging Face's models.
    Parameters, buffers, norm modules, hooks and modes stay as they are. Nothing is compiled, and a
    second call is harmless. See docs/optimize.md.

    Args:
        model: Any module.

    Returns:
        ``model``, changed in place.
    """
    left = meant_for_quantization(model)
    # Every class is made before any is assigned, so that an error changes nothing.
    new_classes = {
        module: classes.optimized(type(module), plan)
        for module in model.modules()
        if module not in left
        and not classes.is_optimized(type(module))
        and (plan := plan_for(module, type(module))[0])
    }
    for module, kind in new_classes.items():
        module.__class__ = kind
    _replace_children(model, substitutes.stand_in_for)
    return model


def unoptimize(model: _Model) -> _Model:
    """Undoes :func:`optimize`.

    Args:
        model: Any module.

    Returns:
        ``model``, changed in place.
    """
    for module in model.modules():
        if classes.is_optimized(type(module)):
            module.__class__ = classes.restored(type(module))
    _replace_children(model, substitutes.original_for)
    return model


@contextmanager
def optimization_report(model: nn.Module) -> Iterator[dict[str, str]]:
    """Tells what an optimized model did inside the ``with`` block, and what it left and why.

    Args:
        model: The model that the block runs.

    Returns:
        A context. Its dictionary is filled when the block ends, with an outcome for the name of
        each norm, and of each function or module that ours stood for. See
        docs/optimize.md#the-report.
    """
    outcomes: dict[str, str] = {}
    listener = report.Listener()
    report.LISTENERS.append(listener)
    try:
        yield outcomes
    finally:
        report.LISTENERS.remove(listener)
    quantizable = meant_for_quantization(model)
    for name, module in model.named_modules():
        if layers.is_norm(module):
            fusion = listener.fusions.get(module)
            outcomes[name] = fusion or f"left: {_why_left(model, name, quantizable)}"
        elif substitutes.stands_in(module):
            outcomes[name] = "ours"
    outcomes.update(dict.fromkeys(sorted(listener.substitutes), "ours"))


def _why_left(model: nn.Module, name: str, quantizable: set[nn.Module]) -> str:
    if not layers.is_unobserved(model.get_submodule(name)):
        return "it has a hook, or a forward of its own"
    parent = model.get_submodule(name.rpartition(".")[0])
    if parent in quantizable:
        return "the model is meant for quantization"
    reasons = plan_for(parent, classes.restored(type(parent)))[1]
    return "; ".join(reasons) or "no rewritten method called it with an input that the kernel takes"


def _replace_children(model: nn.Module, replace: Callable[[nn.Module], nn.Module | None]) -> None:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if layers.is_unobserved(child) and (replacement := replace(child)) is not None:
                setattr(parent, name, replacement)
