"""SyncBatchNorm under nn.DataParallel, with the replicas in threads on one device."""

import copy
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from encoding_ops.compat._adapters import replicas as meetings
from encoding_ops.compat._adapters.batchnorm import SyncBatchNorm
from legacy import randn
from support import assert_values, column, each_16_bit_dtype


@pytest.fixture(autouse=True)
def _a_hang_soon_fails(monkeypatch):
    monkeypatch.setattr(meetings, "TIMEOUT_SECONDS", 60)


def replicate(model, count):
    """torch's own function. Its broadcast needs a GPU, so here all replicas share memory."""

    def broadcast(tensors, devices, detach=False):
        return [[t.detach() if detach else t.view_as(t) for t in tensors] for _ in devices]

    module = sys.modules["torch.nn.parallel.replicate"]
    with mock.patch.object(module, "_broadcast_coalesced_reshape", broadcast):
        return module.replicate(model, [0] * count)


def start(replicas, inputs):
    with ThreadPoolExecutor(len(replicas)) as pool:
        return [pool.submit(replica, x) for replica, x in zip(replicas, inputs, strict=True)]


def in_parallel(model, inputs):
    return torch.cat([call.result() for call in start(replicate(model, len(inputs)), inputs)])


def network(device, **options):
    shared = SyncBatchNorm(3, **options)
    model = nn.Sequential(nn.Conv1d(3, 3, 1), nn.Sequential(shared, SyncBatchNorm(3)), nn.Tanh())
    model.extend([nn.Conv1d(3, 3, 1), shared])
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model.to(device).double()


def training_step(model, forward, x):
    x = x.clone().requires_grad_()
    y = forward(x)
    gradients = torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])
    return y, gradients, model.state_dict()


def assert_trains_as_one(model, forward, x):
    alone = copy.deepcopy(model)
    torch.testing.assert_close(training_step(model, forward, x), training_step(alone, alone, x))


@pytest.mark.parametrize("sizes", [[4], [2, 2], [1, 7], [0, 3, 1], [1] * 9, [0, 0]], ids=str)
def test_any_number_of_replicas_equal_one_call(device, sizes):
    model, x = network(device), randn(sum(sizes), 3, 5, device=device)
    assert_trains_as_one(model, lambda x: in_parallel(model, x.split(sizes)), x)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "leaky_relu"},
        {"activation": "relu"},
        {"unbiased": True},
        {"momentum": None},
        {"affine": False},
    ],
    ids=str,
)
def test_options_while_the_number_of_replicas_changes(device, options):
    model = network(device, **options)
    for count, training in [(3, True), (2, False), (2, True), (4, True)]:
        x = randn(12, 3, 2, device=device)
        assert_trains_as_one(
            model.train(training), lambda x, n=count: in_parallel(model, x.chunk(n)), x
        )


def test_the_layer_as_the_whole_model_with_one_value_a_replica(device):
    layer = SyncBatchNorm(1, unbiased=True).to(device)
    assert_values(in_parallel(layer, column([1, 3], device).chunk(2)), [-1, 1])
    assert_values(torch.cat([layer.running_mean, layer.running_var]), [0.2, 1.1])
    assert layer.num_batches_tracked == 1


def test_the_variance_does_not_cancel(device):
    x = column([10000, 10001, 10002, 10003], device)
    y = in_parallel(SyncBatchNorm(1).to(device), x.split([1, 3]))
    assert_values(y, [-1.3416, -0.4472, 0.4472, 1.3416])


@each_16_bit_dtype
def test_16_bit_statistics_do_not_overflow(device, dtype):
    layer = SyncBatchNorm(1, unbiased=True).to(device)
    inputs = [torch.full((1, 1, 256, 256), v, dtype=dtype, device=device) for v in (-300, 300)]
    y = in_parallel(layer, inputs)
    y.sum().backward()
    assert y.dtype == dtype
    assert_values(y.detach().float().unique(), [-1, 1])
    assert_values(torch.cat([layer.running_var, layer.bias.grad]), [9001, 131072], atol=1)


def test_sync_false_keeps_the_replicas_apart(device):
    layer = SyncBatchNorm(1, momentum=1, sync=False).to(device)
    assert_values(in_parallel(layer, column([0, 2, 10, 30], device).chunk(2)), [-1, 1, -1, 1])
    assert_values(layer.running_mean, [1])


def test_without_running_statistics_only_training_synchronizes(device):
    layer = SyncBatchNorm(1, affine=False, track_running_stats=False)
    inputs = column([0, 2, 4, 6], device).chunk(2)
    assert_values(in_parallel(layer, inputs), [-1.3416, -0.4472, 0.4472, 1.3416])
    assert_values(in_parallel(layer.eval(), inputs), [-1, 1, -1, 1])


def test_the_replicas_of_separate_calls_stay_apart_and_can_be_used_again():
    layer = SyncBatchNorm(1, track_running_stats=False)
    model = nn.Sequential(layer)
    _never_called, first, second = (replicate(model, 2) for _ in range(3))
    for _ in range(3):
        calls = start(first + second, column([0, 2, 30, 10], "cpu").chunk(4))
        assert_values(torch.cat([call.result() for call in calls]), [-1, 1, 1, -1])


class Detour(nn.Module):
    """Calls `instead` in place of layer `place`, on the replica whose input is marked by a NaN."""

    def __init__(self, place, instead):
        super().__init__()
        self.layers = nn.ModuleList([SyncBatchNorm(1), SyncBatchNorm(1)])
        self.place, self.instead = place, instead

    def forward(self, x):
        marked = x.isnan().any()
        x = x.nan_to_num()
        for place, layer in enumerate(self.layers):
            x = self.instead(layer, x) if marked and place == self.place else layer(x)
        return x


def run_out_of_memory(layer, x):
    raise torch.OutOfMemoryError("no room")


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize(
    ("instead", "error", "message"),
    [
        (run_out_of_memory, torch.OutOfMemoryError, "no room"),
        (lambda layer, x: layer(x.repeat(1, 2)), RuntimeError, "of shape [N, 1, *], got [1, 2]"),
    ],
    ids=["before the layer", "in the layer"],
)
def test_the_error_of_one_replica_reaches_all(device, culprit, place, instead, error, message):
    model, x = Detour(place, instead).to(device), column([1, 2, 3], device)
    x[culprit] = torch.nan
    failed = replicate(model, 3)
    for call in start(failed, x.chunk(3)):
        assert isinstance(call.exception(), error)
        assert message in str(call.exception())
    assert (model.layers[place].running_mean, model.layers[place].num_batches_tracked) == (0, 0)

    assert_values(in_parallel(model, column([1, 3], device).chunk(2)), [-1, 1])
    again = start(failed, column([1, 2, 3], device).chunk(3))
    assert_values(torch.cat([call.result() for call in again]), [-1.2247, 0, 1.2247])


def test_a_replica_that_skips_the_layer_is_an_error():
    model = Detour(1, lambda layer, x: x)
    with pytest.raises(RuntimeError, match="another replica returned without calling this layer"):
        in_parallel(model, column([1, torch.nan], "cpu").chunk(2))


def test_a_replica_that_is_never_called_is_an_error(monkeypatch):
    monkeypatch.setattr(meetings, "TIMEOUT_SECONDS", 0)
    with pytest.raises(RuntimeError, match=r"replicas \[0, 2\] did not call this layer within 0 s"):
        replicate(SyncBatchNorm(1), 3)[1](torch.ones(2, 1))


def test_a_checkpoint_is_an_error():
    model = Detour(0, lambda layer, x: checkpoint(layer, x, use_reentrant=False))
    y = in_parallel(model, column([1, torch.nan], "cpu").chunk(2))
    with pytest.raises(RuntimeError, match="cannot be inside a checkpoint"):
        y.sum().backward()


def test_a_call_leaves_nothing_behind():
    model = network("cpu")
    gc.disable()  # a cycle would hold every device's copy of the weights
    try:
        replicas = replicate(model, 2)
        outputs = [call.result() for call in start(replicas, randn(4, 3, 5).chunk(2))]
        left = [weakref.ref(item) for item in (*outputs, *replicas[0].modules())]
        del replicas, outputs
        assert [item() for item in left] == [None] * len(left)
    finally:
        gc.enable()
    assert not any(module._forward_hooks for module in model.modules())
    assert pickle.loads(pickle.dumps(model))[1][0].track_running_stats


def test_other_modules_are_not_asked_whether_they_are_replicas():
    class Wrapper(nn.Module):
        def __getattr__(self, name):
            return getattr(self._modules["inner"], name)

    replicate(SyncBatchNorm(1), 2)
    wrapper = Wrapper()
    wrapper.inner = nn.Linear(2, 3)
    assert wrapper.in_features == 2


@pytest.mark.cuda
@pytest.mark.parametrize("batch", [1, 2, 7])
def test_data_parallel_itself(batch):
    model = network("cuda")
    parallel = nn.DataParallel(model, device_ids=[0, 0, 0])
    assert_trains_as_one(model, parallel, randn(batch, 3, 5, device="cuda"))


@pytest.mark.cuda
def test_data_parallel_itself_reports_the_error_of_its_last_replica():
    parallel = nn.DataParallel(Detour(0, run_out_of_memory).cuda(), device_ids=[0, 0, 0])
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        parallel(column([1, 2, torch.nan], "cuda"))


@pytest.mark.cuda
def test_replicas_on_streams_of_their_own():
    def on_a_stream(replica):
        def call(value):
            with torch.cuda.stream(torch.cuda.Stream()):
                x = torch.zeros(1, 1, device="cuda")
                torch.cuda._sleep(value * 10**8)
                return replica(x + value).cpu()

        return call

    replicas = replicate(SyncBatchNorm(1).cuda(), 2)
    torch.cuda.synchronize()
    calls = start([on_a_stream(replica) for replica in replicas], [1, 3])
    assert_values(torch.cat([call.result() for call in calls]), [-1, 1])
