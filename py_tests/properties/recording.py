"""Valid calls of every operator, recorded while the rows of operator_table.py run."""

from functools import cache

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_all_only, tree_map_only

from calls import Call
from operator_table import SAMPLES

each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=str)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "encoding":
            self.calls.append(Call.of(op, args, kwargs).on("cpu"))
        return op(*args, **kwargs or {})


def _around_an_exchange(call):
    """What a compiler makes of a training call that names its process group."""
    arguments = call.arguments
    if call.name in ("_syncbn_train", "_syncbn_train_inplace"):
        before = Call.of(torch.ops.encoding._syncbn_totals.default, keywords=arguments)
        return [before, call.with_({"totals": before.run("cpu")[0]})]
    if call.name == "_syncbn_backward" and arguments["training"]:
        keywords = arguments | {"output_mask": [True, True]}
        before = Call.of(torch.ops.encoding._syncbn_backward_totals.default, keywords=keywords)
        after = {"totals": before.run("cpu")[0], "output_mask": [True, False, False, False]}
        return [before, call.with_(after)]
    return []


def _under_optimize(call):
    """What an optimized model calls instead."""
    if call.name == "_syncbn_train":
        keywords = call.arguments | {"num_batches_tracked": torch.tensor(3)}
        return [Call.of(torch.ops.encoding._syncbn_track.default, keywords=keywords)]
    if call.name == "_syncbn_eval":
        return [Call.of(torch.ops.encoding._syncbn_overwrite.default, keywords=call.arguments)]
    if call.name == "_moments_backward" and (x := call.arguments["input"]).dim() == 4:
        window = {"input": x, "input_size": list(x.shape[2:]), "size": 3, "stride": 2, "padding": 1}
        pool = Call.of(torch.ops.encoding._max_pool.default, keywords=window)
        results = dict(zip(("grad_output", "argmax"), pool.run("cpu"), strict=True))
        return [
            pool,
            Call.of(torch.ops.encoding._max_pool_backward.default, keywords=window | results),
        ]
    return []


def _with_a_shortcut(call):
    """What a large residual block calls on a GPU."""
    if call.name != "_syncbn_backward" or not call.arguments["training"]:
        return []
    gradient = call.arguments["grad_output"]
    keywords = call.arguments | {"shortcut_gradient": gradient.sin(), "output": gradient.cos()}
    return [Call.of(torch.ops.encoding._syncbn_shortcut_backward.default, keywords=keywords)]


def _in_a_second_derivative(call):
    """What a training call across ranks exchanges then."""
    if call.name != "_syncbn_train" or call.arguments["weight"] is None:
        return []
    keywords = {"input": call.arguments["weight"], "group": "default"}
    return [Call.of(torch.ops.encoding._sum_over_ranks.default, keywords=keywords)]


def _under_mmcv(call):
    if call.name != "nms":
        return []
    keywords = call.arguments | {"sigma": 0.5, "min_score": 0.1, "method": 2, "offset": 0.0}
    return [Call.of(torch.ops.encoding._soft_nms.default, keywords=keywords)]


def public_call(sample, tensors):
    return Call.of(sample.op, keywords=sample.arguments(tensors)).on("cpu")


def calls_of(sample, dtype=torch.float32, **sizes):
    """The sample's own call, and then those of the inner operators that it comes down to."""
    tensors = sample.make("cpu", dtype, **sizes)
    own = public_call(sample, tensors)
    with _Recorder() as recorder:
        outputs = [out for out in sample.bind(sample.op)(**tensors) if out.requires_grad]
        torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])
        if sample.has_products:
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                sample.bind(sample.op)(**tensors)
    inner = [call for call in recorder.calls if call.name.startswith("_") and call.op != own.op]
    relations = (_around_an_exchange, _under_optimize, _with_a_shortcut, _in_a_second_derivative)
    related = [each for call in inner for relation in relations for each in relation(call)]
    return [own, *inner, *related, *_under_mmcv(own)]


@cache
def _distinct_calls(dtype, batch):
    calls = {}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for sample in SAMPLES:
            for call in calls_of(sample, dtype, batch=batch, side=7):
                signature = (call.name, *((key, t.dtype) for key, t in call.tensors.items()))
                calls.setdefault(signature, call)
    return calls.values()


def valid_calls(name, dtype=torch.float32, batch=6):
    """One for each set of tensors that the operator takes. Unrelated sizes mostly differ."""
    calls = [call for call in _distinct_calls(dtype, batch) if call.name == name]
    assert calls, f"no row of operator_table.py reaches {name}"
    return calls


def copies(arguments):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), arguments)


class _PublicRecorder(TorchFunctionMode):
    def __init__(self, op):
        super().__init__()
        self.op, self.calls = op, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (self.op, self.op.overloadpacket):
            names = (argument.name for argument in self.op._schema.arguments)
            self.calls.append(copies(dict(zip(names, args, strict=False)) | (kwargs or {})))
        return function(*args, **kwargs or {})


def random_calls(sample, draw, dtype):
    """The operator's arguments by name, for each call in one of the row's random checks."""
    with _PublicRecorder(sample.op) as recorder:
        sample.check_random(sample.name, draw, dtype)
    calls = [c for c in recorder.calls if tree_all_only(torch.Tensor, lambda t: not t.is_meta, c)]
    assert calls
    return calls
