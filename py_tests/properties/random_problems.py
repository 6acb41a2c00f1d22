"""What several families need to check a random problem, with their own tolerances.

Those are relative to a result's largest value. A tiny result may cancel as a whole, so the data
of a plain sum is positive, or whole numbers.
"""

from hypothesis import strategies as st

from correlation_cases import MOTIONS
from strategies import pairs, some_of, stridings_for
from support import positive, whole

uncancelling = st.sampled_from([positive, whole])
motions = st.sampled_from(list(MOTIONS))
shares_of_hostile_values = st.sampled_from([0, 0, 0.05])


def at_random_strides(draw, tensors):
    chosen = draw(stridings_for(list(tensors)), label="strides")
    return {key: None if t is None else chosen[key](t) for key, t in tensors.items()}


def window_settings(draw):
    """Of a convolution, with the sides that its input needs at least."""
    choices = {
        "kernel_size": pairs(1, 4),
        "stride": pairs(1, 3),
        "padding": pairs(0, 4),
        "dilation": pairs(1, 3),
    }
    settings = draw(st.fixed_dictionaries(choices), label="window")
    axes = zip(*(settings[key] for key in choices), strict=True)
    return settings, [d * (k - 1) + 1 - 2 * p for k, _, p, d in axes]


def at_least(shape, sides):
    return (*shape[:2], *map(max, shape[2:], sides))


def check_maps(draw, problem):
    """For the problems of the correlation and interpolation families."""
    # Which memory format arbitrary strides stand for is torch's guess, and no promise of ours.
    problem.check_format = lambda output, first: None
    tensors = problem.tensors | {"grad_output": problem.grad_output}
    problem.check(at_random_strides(draw, tensors), draw(some_of(problem.tensors), label="wanted"))
