"""The operators as typed, scriptable functions."""

from encoding_ops.functional.syncbn import moments, syncbn_forward, syncbn_forward_

__all__ = ["moments", "syncbn_forward", "syncbn_forward_"]
