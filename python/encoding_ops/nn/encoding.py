"""Layers that pool a feature map of any size into one residual per learned codeword."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from encoding_ops._torch_compat import is_exporting, under_torch_func
from encoding_ops.functional import aggregate, encode, scaled_l2
from encoding_ops.nn._leaf import Leaf, refuse_to_trace


def _positions(x: Tensor) -> Tensor:
    """(B, D, *) as (B, N, D): a view, if ``x`` is contiguous or channels-last."""
    return x.flatten(2).transpose(1, 2)


def _widened(tensor: Tensor) -> Tensor:
    # torch 2.6 cannot load an exported program that calls promote_types.
    return tensor if tensor.dtype == torch.float64 else tensor.float()


class _Codebook(Leaf):
    def __init__(
        self, D: int, K: int, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.D, self.K = D, K
        self.codewords = nn.Parameter(torch.empty(K, D, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        """Draws the codewords again."""
        bound = 1 / math.sqrt(max(self.K * self.D, 1))
        nn.init.uniform_(self.codewords, -bound, bound)

    def reset_params(self) -> None:
        """PyTorch-Encoding's name for ``reset_parameters``."""
        self.reset_parameters()

    def extra_repr(self) -> str:
        return f"N x {self.D}=>{self.K}x{self.D}"


class Encoding(_Codebook):
    """The layer of Deep-TEN and EncNet, which pools a map into one residual per codeword.

    Each position is assigned softly to the codewords, by its scaled squared distances from them.
    Row k of the result is the weighted sum of all positions' residuals from codeword k. The
    parameters are ``codewords`` (K, D) and ``scale`` (K). See docs/encoding.md#the-layers.

    Args:
        D: The number of features.
        K: The number of codewords.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
        softmax_dim: 2 takes the softmax over the codewords. 1 takes it over the positions, for
            models trained with PyTorch-Encoding 0.4 or older.
    """

    def __init__(
        self,
        D: int,
        K: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        softmax_dim: int = 2,
    ) -> None:
        if softmax_dim not in (1, 2):
            raise ValueError(
                f"{type(self).__name__}: expected softmax_dim to be 1 (positions) or "
                f"2 (codewords), got {softmax_dim!r}"
            )
        super().__init__(D, K, device, dtype)
        self.softmax_dim = softmax_dim
        self.scale = nn.Parameter(torch.empty(K, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the codewords uniformly in ±1/√(K·D), and the scales in (−1, 0)."""
        super().reset_parameters()
        nn.init.uniform_(self.scale, -1, 0)

    def forward(self, x: Tensor) -> Tensor:
        """From (B, D, *) to (B, K, D)."""
        return self._encode(x, self.scale)

    def _encode(self, x: Tensor, scale: Tensor) -> Tensor:
        if self.softmax_dim == 2:
            return encode(x, self.codewords, scale)
        positions = _positions(x)
        # Logits run into the thousands, where 16 bits leave nothing for the softmax.
        logits = scaled_l2(_widened(positions), _widened(self.codewords), _widened(scale))
        return aggregate(logits.softmax(1), positions, self.codewords)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:  # noqa: ANN401
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # The parameters look alike under both settings, and mean different things.
        if metadata := getattr(destination, "_metadata", {}).get(prefix[:-1]):
            metadata["softmax_dim"] = self.softmax_dim

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        errors: list[str],
    ) -> None:
        saved = metadata.get("softmax_dim", self.softmax_dim)
        if saved != self.softmax_dim and f"{prefix}codewords" in state_dict:
            errors.append(
                f"{prefix}codewords was trained with softmax_dim={saved}, and this layer has "
                f"{self.softmax_dim}. PyTorch-Encoding has 1 in generation 0.4, and 2 since."
            )
            return
        super()._load_from_state_dict(
            state_dict, prefix, metadata, strict, missing_keys, unexpected_keys, errors
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + (", softmax_dim=1" if self.softmax_dim == 1 else "")


class EncodingDrop(Encoding):
    """:class:`Encoding` with random scales, as a regularizer.

    Every call first overwrites ``scale``: uniformly in (−1, 0) in training, and with −0.5 in
    evaluation. Under ``torch.func``, and in an export for evaluation, the values are not stored.

    Args:
        D: The number of features.
        K: The number of codewords.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
        softmax_dim: As for :class:`Encoding`.
    """

    def forward(self, x: Tensor) -> Tensor:
        """From (B, D, *) to (B, K, D)."""
        if not torch.jit.is_scripting():
            refuse_to_trace(self, x)
        if torch.jit.is_scripting():
            with torch.no_grad():  # freezing drops detach()
                self._overwrite_scale()
        elif is_exporting() and not self.training:
            # A package that writes to a parameter returns it too, and then no loader can run it.
            return self._encode(x, self.scale - self.scale.detach() - 0.5)
        elif under_torch_func():  # which lets no function change its model
            drawn = -torch.rand_like(self.scale) if self.training else -0.5
            return self._encode(x, self.scale - self.scale.detach() + drawn)
        else:  # torch cannot load an exported program whose no_grad block gives no result
            self._overwrite_scale()
        # A copy, since the next call may come before this one's backward.
        return self._encode(x, self.scale.clone())

    def _overwrite_scale(self) -> None:
        if self.training:
            self.scale.detach().uniform_(-1.0, 0.0)
        else:
            self.scale.detach().fill_(-0.5)


class EncodingCosine(_Codebook):
    """:class:`Encoding` with inner products as logits, and so without ``scale``.

    Despite the name, neither the features nor the codewords are normalized.

    Args:
        D: The number of features.
        K: The number of codewords.
        device: Where the codewords are made.
        dtype: The codewords' dtype.
    """

    def __init__(
        self,
        D: int,
        K: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(D, K, device, dtype)
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        """From (B, D, *) to (B, K, D)."""
        positions = _positions(x)
        # matmul would copy x, to fold its batch into one product.
        codewords = self.codewords.to(x.dtype).t().expand(x.size(0), -1, -1)
        logits = torch.bmm(positions, codewords)
        return aggregate(_widened(logits).softmax(2), positions, self.codewords)
