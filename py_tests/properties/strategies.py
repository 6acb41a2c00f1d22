"""What the property tests draw. Tensors' values come from torch's generator, through `seeds`."""

from dataclasses import dataclass
from functools import partial

import torch
from hypothesis import strategies as st

from support import DTYPES, LAYOUTS, in_layout

seeds = st.integers(0, 2**31)
dtypes = st.sampled_from(DTYPES)


def sizes(most, least=1):
    """As often as not beside a multiple of 8, where vectors and tiles end."""
    edges = [size for size in range(max(least, 7), most + 1) if size % 8 in (7, 0, 1)]
    anywhere = st.sampled_from(range(least, most + 1))
    return anywhere | st.sampled_from(edges) if edges else anywhere


def images(channels=40, side=40, least_side=1):
    return st.tuples(sizes(3), sizes(channels), sizes(side, least_side), sizes(side, least_side))


def pairs(least, most):
    return st.tuples(*[st.integers(least, most)] * 2)


def some_of(keys):
    return st.lists(st.sampled_from(list(keys)), min_size=1, unique=True)


@dataclass(frozen=True)
class Striding:
    """Copies a tensor to a slice of a permuted one. NaNs around it show a read beyond it."""

    order: tuple[int, ...]  # of the dimensions in memory, outermost first
    steps: tuple[int, ...]
    margins: tuple[int, ...]

    def __call__(self, tensor):
        # A sixth dimension is innermost, with the step and the margin of the first.
        order = [dim for dim in (*self.order, 5) if dim < tensor.dim()]
        axes = list(zip(tensor.shape, self.steps * 2, self.margins * 2, strict=False))
        room = [size * step + 2 * margin for size, step, margin in axes]
        whole = torch.empty_permuted(room, order, dtype=tensor.dtype)
        whole.fill_(torch.nan if tensor.is_floating_point() else -7)
        part = tuple(slice(margin, margin + size * step, step) for size, step, margin in axes)
        return whole[part].copy_(tensor)


def _dense(layout, tensor):
    return in_layout(tensor, layout) if tensor.dim() > 1 else tensor


def _for_each_dimension(values):
    return st.tuples(*[st.sampled_from(values)] * 5)


# Functions that put a tensor of up to six dimensions at other strides.
dense_layouts = st.sampled_from([partial(_dense, layout) for layout in LAYOUTS])
stridings = dense_layouts | st.builds(
    Striding,
    st.sampled_from([(0, 1, 2, 3, 4), (0, 2, 3, 4, 1)]) | st.permutations(range(5)).map(tuple),
    _for_each_dimension([1, 1, 1, 2]),
    _for_each_dimension([0, 0, 1]),
)


def stridings_for(keys):
    """One dense layout for all, as the tuned paths want it, or any strides for each."""
    alike = dense_layouts.map(partial(dict.fromkeys, keys))
    return alike | st.fixed_dictionaries(dict.fromkeys(keys, stridings))


def hostile_values(dtype):
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        beyond_integers = [1e30, -1e30, 2.0**31, -(2.0**31), 2.0**32, 2.0**63, 2.0**64]
        extremes = [info.max, info.min, info.tiny * info.eps, 0.0, -1.0]
        return [torch.nan, torch.inf, -torch.inf, *beyond_integers, *extremes]
    info = torch.iinfo(dtype)
    wrap_to_small = [2**32, 2**32 + 1, -(2**32)] if dtype == torch.int64 else []
    return [info.min, info.max, -1, -2, 0, 10**4, 2**30, *wrap_to_small]


def spoilt(tensor, share, values=None, where=True):
    """A copy, with about that share of the elements in `where` drawn from `values`."""
    widest = torch.float64 if tensor.is_floating_point() else torch.int64
    values = torch.tensor(values or hostile_values(tensor.dtype), dtype=widest)
    drawn = values[torch.randint(len(values), tensor.shape)].to(tensor)
    chosen = (torch.rand(tensor.shape) < share) & where
    return tensor.clone().copy_(drawn.where(chosen, tensor))
