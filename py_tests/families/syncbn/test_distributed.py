"""Synchronization between real processes. On CUDA, gloo ranks share one GPU."""

import copy
import datetime
import math
import pickle
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import syncbn_references
from encoding_ops import convert_sync_batchnorm
from encoding_ops.functional import syncbn_forward, syncbn_forward_
from encoding_ops.nn import SyncBatchNorm
from support import (
    DTYPES,
    HAS_TORCHSCRIPT,
    LAYOUTS,
    assert_rounded_from,
    assert_values,
    column,
    waiting_raises,
)
from syncbn_cases import SHAPES, assert_matches, random_arguments, run, safe_gradient
from test_distributed_models import trains_under_ddp


def gathered(tensor):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, tensor.cpu())
    return torch.stack(everyones).to(tensor.device)


def check_split(rank, function, arguments, sizes, **options):
    """The ranks' results together must be those of one call on the whole batch."""
    grad_output = safe_gradient(arguments, **options)
    exact = run(syncbn_references.syncbn_forward, arguments, grad_output, torch.float64, **options)

    def mine(tensor):
        return tensor.split(sizes)[rank] if tensor.dim() > 1 else tensor

    local = {name: mine(tensor) for name, tensor in arguments.items()}
    got = run(function, local, mine(grad_output), group="default", **options)
    for name in ("running_mean", "running_var"):
        assert (gathered(got[name]) == got[name]).all()
    for name in ("weight", "bias"):
        assert sizes[rank] > 0 or not got[name].any()
        got[name] = gathered(got[name]).sum(0)
    assert_matches(got, exact, select=mine)


def equals_one_call(rank, device, fractions):
    for name in ("odd_channels", "odd_short_rows", "strips", "split_channels", "ragged_last_slice"):
        shape = SHAPES[name]
        sizes = [int(shape[0] * fraction) for fraction in fractions[:-1]]
        sizes.append(shape[0] - sum(sizes))
        for layout in LAYOUTS:
            for dtype in DTYPES:
                arguments = random_arguments(shape, dtype, device, layout, residual=True)
                check_split(rank, syncbn_forward, arguments, sizes, activation="relu")
            arguments = random_arguments(shape, torch.float32, device, layout)
            check_split(rank, syncbn_forward_, arguments, sizes, activation="leaky_relu")


@pytest.mark.parametrize("fractions", [(0.25, 0.75), (0, 1)], ids=["uneven", "empty_rank"])
def test_two_ranks_equal_one_call(ranks, device, fractions):
    ranks.run(2, equals_one_call, device, fractions)


@pytest.mark.parametrize("fractions", [(0.5, 0, 0.5), (0.25, 0.25, 0, 0.5)], ids=["three", "four"])
def test_more_ranks_equal_one_call(ranks, fractions):
    ranks.run(len(fractions), equals_one_call, "cpu", fractions)


def large_residual_equals_one_call(rank):
    for layout in LAYOUTS:
        arguments = random_arguments((22, 64, 128, 128), torch.float32, "cuda", layout, True)
        check_split(rank, syncbn_forward, arguments, [11, 11], activation="relu")


@pytest.mark.cuda
def test_ranks_that_store_the_residual_gradient_first(ranks):
    ranks.run(2, large_residual_equals_one_call)


def local_results_and_launches(layout):
    torch.manual_seed(0)
    arguments = random_arguments((16, 70, 112, 112), torch.float32, "cuda", layout)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        results = run(syncbn_forward, arguments, torch.randn_like(arguments["input"]))
        torch.cuda.synchronize()
    return results, sum("sweep_kernel" in event.name for event in profile.events())


def local_norm_has_no_grid_barrier(rank):
    time.sleep(0.2)  # the library looks for a group only now and then
    in_job = [local_results_and_launches(layout) for layout in LAYOUTS]
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.2)
    for layout, (results, launches) in zip(LAYOUTS, in_job, strict=True):
        alone, launches_alone = local_results_and_launches(layout)
        assert (launches, launches_alone) == (4, 2)
        assert_close(results, alone, rtol=0, atol=0)


@pytest.mark.cuda
def test_in_a_job_of_several_ranks_no_kernel_waits_for_the_whole_gpu(ranks):
    ranks.run(2, local_norm_has_no_grid_barrier)


def known_values(rank, device):
    layer = SyncBatchNorm(1, device=device)
    x = column([[0], [2, 4, 6]][rank], device).requires_grad_()
    y = layer(x)
    (y.sum() * (rank == 0)).backward()
    assert_values(y, [[-1.3416], [-0.4472, 0.4472, 1.3416]][rank])
    assert_values(x.grad, [[0.1342], [-0.1789, -0.0447, 0.0894]][rank])
    assert_values(torch.cat([layer.running_mean, layer.running_var]), [0.3, 1.5667])
    assert_values(layer.bias.grad, [[1], [0]][rank])  # local: DDP is the one to reduce it

    layer = SyncBatchNorm(1, device=device)
    assert_values(layer(column([[1], [3]][rank], device)), [[-1], [1]][rank])
    assert_values(layer.running_var, [1.1])

    layer = SyncBatchNorm(1, device=device)
    x = column([[], [1, 3]][rank], device).requires_grad_()
    y = layer(x)
    y.sum().backward()
    assert_values(y, [[], [-1, 1]][rank])
    assert_values(x.grad, [[], [0, 0]][rank])
    assert_values(torch.cat([layer.running_mean, layer.running_var]), [0.2, 1.1])

    layer = SyncBatchNorm(1, device=device)
    assert_values(layer(column([[], [7]][rank], device)), [[], [0]][rank])
    assert_values(layer.running_var, [0.9])

    layer = SyncBatchNorm(1, device=device)
    layer(column([], device).requires_grad_()).sum().backward()
    state = [layer.running_mean, layer.running_var, layer.weight.grad, layer.bias.grad]
    assert_values(torch.cat(state), [0, 1, 0, 0], atol=0)

    # The ranks need not agree on trailing sizes or layout.
    x = (
        torch.arange(8.0, device=device).reshape(1, 2, 2, 2)
        if rank
        else torch.zeros(4, 2, device=device)
    )
    layer = SyncBatchNorm(2, momentum=1.0, device=device)
    layer(x)
    assert_values(layer.running_mean, [0.75, 2.75])

    x = torch.tensor([[math.nan if rank else 0.0, rank]], device=device)
    y = SyncBatchNorm(2, device=device)(x)
    assert y[0, 0].isnan()
    assert_values(y[0, 1], [[-1], [1]][rank])


def test_known_values(ranks, device):
    ranks.run(2, known_values, device)


def large_mean(rank, device):
    for dtype, mean, rtol in [(torch.float32, 1e4, 1e-4), (torch.float64, 1e8, 1e-8)]:
        x = torch.randn(4000, 3, dtype=dtype, device=device) + mean
        x[:, 2] = mean / 3
        layer = SyncBatchNorm(3, momentum=1.0, device=device, dtype=dtype)
        y = layer(x.split([1001, 2999])[rank])
        expected = (x.double() - mean).var(0)
        assert_close(layer.running_var.double(), expected, rtol=rtol, atol=rtol)
        assert not y[:, 2].any()


def test_variance_survives_a_large_mean(ranks, device):
    ranks.run(2, large_mean, device)


def collectives_in(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return [event.name for event in profile.events() if event.name.startswith("c10d::")]


def counts_collectives(rank):
    layer = SyncBatchNorm(3, activation="relu")
    x = torch.randn(4, 3, requires_grad=True)
    assert collectives_in(lambda: layer(x)) == ["c10d::allreduce_"]
    assert collectives_in(layer(x).sum().backward) == ["c10d::allreduce_"]
    assert collectives_in(layer(x.detach()).sum().backward) == []
    if rank == 0:
        for alone in (layer, SyncBatchNorm(3, track_running_stats=False)):
            assert collectives_in(lambda alone=alone: alone.eval()(x).sum().backward()) == []


def test_one_all_reduce_per_direction_and_none_in_evaluation(ranks):
    ranks.run(2, counts_collectives)


def traced_collectives(rank):
    def step(x, group):
        y = syncbn_forward(x, None, None, None, None, activation="elu", group=group)
        return y, torch.autograd.grad(y, x, x)

    x = (torch.randn(4, 3) + rank).requires_grad_()
    for group, visible in [(dist.group.WORLD.group_name, 2), ("default", 0)]:
        graph = make_fx(step)(x, group)
        assert graph.code.count("_c10d_functional.all_reduce") == visible
        assert_close(graph(x, group), step(x, group), rtol=0, atol=0)


def test_tracers_see_the_collectives_of_a_named_group(ranks):
    ranks.run(2, traced_collectives)


def subgroups(rank):
    pair, _ = dist.new_group([0, 1]), dist.new_group([2, 3])
    model = convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(1)), pair)
    if rank >= 2:
        assert_values(model(column([5, 7], "cpu")), [-1, 1])
        return
    from_torch = convert_sync_batchnorm(nn.SyncBatchNorm(1, process_group=pair))
    assert model[0].process_group is from_torch.process_group is pair
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    if HAS_TORCHSCRIPT:
        copies.append(torch.jit.script(model))
    for layer in (model, from_torch, *copies):
        assert_values(layer(column([rank], "cpu")), [[-1], [1]][rank])


def test_only_the_named_group_takes_part(ranks):
    ranks.run(4, subgroups)


def lost_peer(rank):
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    layer = SyncBatchNorm(3, process_group=group, inplace=True)
    if rank == 0:
        x = torch.ones(4, 3)
        with pytest.raises(RuntimeError, match=r"(?i)timed out"):
            layer(x)
        assert (x == 1).all()
        assert_close(layer.state_dict(), SyncBatchNorm(3).state_dict(), rtol=0, atol=0)


def test_lost_peer_is_an_error_that_changes_nothing(ranks):
    ranks.run(2, lost_peer)


def out_of_step(rank, device, cause, compiles):
    layer = SyncBatchNorm(2, momentum=1.0, device=device)
    model = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer
    x = torch.randn(64, 2, device=device) + 10
    y = model(x.requires_grad_(rank == 0 or cause == "skipped"))
    before = copy.deepcopy(layer.state_dict())
    if rank == 0:
        with pytest.raises(RuntimeError, match="expected every rank to be in backward"):
            y.sum().backward()
        assert x.grad is None
    else:
        if cause == "requires_grad":
            y.sum().backward()
        with pytest.raises(RuntimeError, match="expected every rank to be in forward"):
            model(x)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)
    layer(x)  # both have raised, so they are in step again
    assert_values(layer.running_mean, [10, 10], atol=0.5)


@pytest.mark.parametrize("cause", ["skipped", "requires_grad"])
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_forward_that_meets_a_backward_raises_on_all_ranks(ranks, device, cause, compiles):
    ranks.run(2, out_of_step, device, cause, compiles)


def alone_in_the_group(rank):
    x = torch.randn(4, 3, requires_grad=True)
    for group in (None, dist.new_group([0])):
        layer = SyncBatchNorm(3, process_group=group)
        forms = [layer, torch.compile(layer, fullgraph=True, backend="aot_eager")]
        for form in forms + ([torch.jit.script(layer)] if HAS_TORCHSCRIPT else []):
            assert collectives_in(lambda form=form: form(x).square().sum().backward()) == []
            assert_close(form(x), nn.BatchNorm1d(3)(x))


def test_group_of_one_does_not_communicate(ranks):
    ranks.run(1, alone_in_the_group)


def on_nccl(rank):
    equals_one_call(rank, "cuda", (1,))
    trains_under_ddp(rank, "cuda", "eager")

    def step(x):
        y = syncbn_forward(x, None, None, None, None, activation="relu", group=name)
        return y, torch.autograd.grad(y.sum(), x)

    # One rank skips the exchange, unless a tracer has put it into a graph.
    name = dist.group.WORLD.group_name
    inputs = [torch.randn(n, 8, 90, 90, device="cuda", requires_grad=True) for n in (4, 0)]
    graphs = [make_fx(step)(x) for x in inputs]
    assert graphs[0].code.count("_c10d_functional.all_reduce") == 2
    plain = SyncBatchNorm(8, momentum=None, activation="relu", device="cuda")
    with waiting_raises():
        for x, with_exchange in zip(inputs, graphs, strict=True):
            with_exchange(x.detach())
            plain(x).sum().backward()

    x, graph = inputs[0].detach(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), torch.no_grad():
        y, _ = graphs[0](x)
    x.normal_()
    graph.replay()
    assert_rounded_from(
        y, syncbn_references.syncbn_forward(x, None, None, None, None, activation="relu")
    )


@pytest.mark.cuda
def test_one_nccl_rank_never_waits_and_can_be_captured(ranks):
    ranks.run(1, on_nccl, backend="nccl")


def mismatch_on_nccl(rank, direction):
    """The totals are what a rank in forward and one in backward would have added up."""
    operators, x = torch.ops.encoding, torch.randn(64, 2, device="cuda") + 10
    broken, healthy = (dist.new_group([0]).group_name for _ in range(2))
    mean, var = x.new_zeros(2), x.new_ones(2)

    def forward(group, totals):
        options = (1.0, 1e-5, "relu", None, group, totals, None, True)
        return operators._syncbn_train(x, None, None, mean, var, *options)

    statistics = operators._syncbn_eval(x, None, None, mean, var, 0, "none", None, None)[1]
    saved = (x, x, None, None, statistics, None, None)
    of_forward = operators._syncbn_totals(x)
    of_backward = operators._syncbn_backward_totals(*saved, "none", None, False, [False] * 2)[0]
    mixed = of_forward + of_backward
    with waiting_raises():
        if direction == "forward":
            spoilt = forward(broken, mixed)[0]
        else:
            options = (True, "none", None, broken, mixed, False, [True, False, False, False])
            spoilt = operators._syncbn_backward(*saved, *options)[0]
        later = forward(broken, of_forward)[0]  # the ranks may now be at different layers
    assert spoilt.isnan().all()
    assert later.isnan().all()
    assert_values(torch.cat([mean, var]), [0, 0, 1, 1], atol=0)
    assert forward(healthy, of_forward)[0].isfinite().all()
    assert_close(mean, x.mean(0))


@pytest.mark.cuda
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_mismatch_under_nccl_gives_nan_without_waiting(ranks, direction):
    ranks.run(1, mismatch_on_nccl, direction, backend="nccl")
