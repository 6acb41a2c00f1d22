"""Lets the ``encoding.parallel`` of the user's own package work on one GPU.

Its model returns a list of each GPU's outputs, and its criterion unpacks them for the loss. With
one GPU, torch returns the outputs bare, and neither the criterion nor ``gather`` expects that.
"""

# ruff: noqa: ANN401 (arguments are passed on as they come)

from types import ModuleType
from typing import Any

from torch import nn


class OnlyReplica(tuple[Any, ...]):
    """A model's outputs, where the code around it may expect a list that holds them."""


def amend(module: ModuleType) -> None:
    model = getattr(module, "DataParallelModel", None)
    criterion = getattr(module, "DataParallelCriterion", None)
    if model is None or criterion is None:
        return
    run_model, run_criterion = model.forward, criterion.forward

    def mark_outputs(self: nn.DataParallel[Any], *inputs: Any, **options: Any) -> Any:
        outputs = run_model(self, *inputs, **options)
        is_bare = len(self.device_ids) == 1 and type(outputs) is tuple
        return OnlyReplica(outputs) if is_bare else outputs

    def unpack_outputs(self: nn.DataParallel[Any], inputs: Any, *rest: Any, **options: Any) -> Any:
        # Many forks changed their loss or their criterion to suit one GPU, so theirs goes first.
        try:
            return run_criterion(self, inputs, *rest, **options)
        except (TypeError, ValueError, AttributeError):
            if not isinstance(inputs, OnlyReplica):
                raise
        targets, keywords = self.scatter(rest, options, self.device_ids)
        return self.module(*inputs, *targets[0], **keywords[0])

    model.forward, criterion.forward = mark_outputs, unpack_outputs
