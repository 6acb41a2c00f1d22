"""Lets mmengine load its own checkpoints, which torch has refused since 2.6."""

from types import ModuleType

from encoding_ops.compat._safe_globals import PLAIN_DATA_IS_SAFE

CHECKPOINT_MODULE = "mmengine.runner.checkpoint"


def amend(module: ModuleType) -> None:
    """Every scheme of path goes through this one method."""
    loader = module.CheckpointLoader
    loader.load_checkpoint = classmethod(PLAIN_DATA_IS_SAFE(loader.load_checkpoint.__func__))
