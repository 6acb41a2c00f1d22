"""EncNet's context module."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from encoding_ops.nn._leaf import Leaf
from encoding_ops.nn.encoding import Encoding
from encoding_ops.nn.syncbn import SyncBatchNorm


class ContextEncoding(Leaf):
    """EncNet's channel gate: sums up an image in one vector, and reweights its channels by that.

    Its submodules are ``encoding``, ``norm`` and ``gate``. See docs/encoding.md#contextencoding.

    Args:
        channels: C, of the (B, C, *) input.
        codewords: How many the :class:`Encoding` layer has. Each is normalized on its own.
        process_group: The ranks that share the normalization, as for :class:`SyncBatchNorm`.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
    """

    def __init__(
        self,
        channels: int,
        codewords: int = 32,
        process_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.encoding = Encoding(channels, codewords, device, dtype)
        self.norm = SyncBatchNorm(
            codewords, process_group=process_group, device=device, dtype=dtype, activation="relu"
        )
        self.gate = nn.Linear(channels, channels, device=device, dtype=dtype)

    def forward(self, x: Tensor, source: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the gated ``x``, and the (B, C) context for an image-level loss.

        Args:
            x: (B, C, *).
            source: The (B, C, *) features to take the context from, if not ``x`` itself.
        """
        context = self.norm(self.encoding(x if source is None else source)).mean(1)
        weights = self.gate(context).sigmoid().to(x.dtype)
        for _ in range(x.dim() - 2):
            weights = weights.unsqueeze(-1)
        return x * weights, context
