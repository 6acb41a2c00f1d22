"""Synchronization in models that are wrapped, rewritten, scripted, compiled or exported."""

import copy
import io
import pickle
import textwrap

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import encoding_ops
from encoding_ops import revert_sync_batchnorm
from encoding_ops.functional import syncbn_forward, syncbn_forward_
from encoding_ops.nn import PlainBatchNorm, SyncBatchNorm
from support import (
    HAS_TORCHSCRIPT,
    assert_values,
    column,
    needs_torchscript,
    run_python,
)


def rewritten_by_other_tools(rank):
    pair, _ = dist.new_group([0, 1]), dist.new_group([2])
    if rank == 2:
        return
    for layer in (SyncBatchNorm(1, activation="relu"), PlainBatchNorm(1, activation="relu")):
        converted = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(layer), pair)
        assert pair in [getattr(module, "process_group", None) for module in converted.modules()]
    model = nn.SyncBatchNorm.convert_sync_batchnorm(SyncBatchNorm(1, activation="relu"), pair)
    assert_values(DistributedDataParallel(model, process_group=pair)(column([rank], "cpu")), [rank])
    x = column([2 * rank, 2 * rank + 1], "cpu")
    assert_values(encoding_ops.batch_norm_act(nn.BatchNorm1d(1), x, "relu"), [0, 1])
    synchronized = encoding_ops.batch_norm_act(nn.SyncBatchNorm(1, process_group=pair), x, "relu")
    assert_values(synchronized, [[0, 0], [0.4472, 1.3416]][rank])


def test_other_tools_pass_their_group_on(ranks):
    ranks.run(3, rewritten_by_other_tools)


@needs_torchscript
@pytest.mark.parametrize("with_package", [True, False], ids=["package", "library_alone"])
def test_script_finds_the_default_group_after_failed_attempts(tmp_path, with_package):
    torch.jit.script(SyncBatchNorm(1)).save(tmp_path / "norm.pt")
    library = f"torch.ops.load_library({encoding_ops.library_path()!r})"
    code = f"""
        import datetime, torch, torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore
        {"import encoding_ops" if with_package else library}
        for _ in range({20 if with_package else 2}):
            try:
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=2,
                                        timeout=datetime.timedelta(milliseconds=10))
            except RuntimeError:
                pass
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        with torch.profiler.profile() as profile:
            torch.jit.load("norm.pt")(torch.randn(4, 1))
        events = [event.name for event in profile.events()]
        print(dist.group.WORLD.group_name != "0", events.count("c10d::allreduce_"))
    """
    assert run_python("-c", textwrap.dedent(code), cwd=tmp_path).split() == ["True", "1"]


class TwoBranches(nn.Module):
    """Nothing but the order of the calls tells which of its collectives is which."""

    def __init__(self, channels):
        super().__init__()
        self.coarse = SyncBatchNorm(channels, affine=False)
        self.fine = SyncBatchNorm(channels, activation="relu")

    def forward(self, x):
        return self.coarse(x.amax((2, 3), keepdim=True)) * self.fine(x, residual=x)


def make_network(device):
    return nn.Sequential(
        nn.Conv2d(2, 5, 3),
        SyncBatchNorm(5, activation="leaky_relu", inplace=True),
        TwoBranches(5),
        nn.Conv2d(5, 3, 1),
        SyncBatchNorm(3, activation="silu"),
    ).to(device, torch.float64)


def trains_under_ddp(rank, device, mode):
    world_size = dist.get_world_size()
    network = make_network(device)
    whole = revert_sync_batchnorm(copy.deepcopy(network))
    if mode == "scripted":
        network = torch.jit.script(network)
    model = network
    if mode == "compiled":
        # Inductor's own convolutions fail on an empty batch if it may change their layout.
        options = {"layout_optimization": False}
        model = torch.compile(network, fullgraph=True, dynamic=True, options=options)
    model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD([*model.parameters(), *whole.parameters()], lr=0.01)

    for first_size in (2, 4, 0):
        sizes = [first_size] + [3] * (world_size - 1) if world_size > 1 else [first_size + 2]
        x = torch.randn(sum(sizes), 2, 6, 6, dtype=torch.float64, device=device)
        optimizer.zero_grad()
        (model(x.split(sizes)[rank]).square().sum() * world_size).backward()  # DDP averages
        whole(x).square().sum().backward()
        optimizer.step()
        assert_close(network.state_dict(), whole.state_dict(), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "mode", ["eager", pytest.param("scripted", marks=needs_torchscript), "compiled"]
)
def test_ddp_on_two_ranks(ranks, device, mode):
    ranks.run(2, trains_under_ddp, device, mode)


@pytest.mark.parametrize("world_size", [3, 4])
def test_ddp_on_more_ranks(ranks, world_size):
    ranks.run(world_size, trains_under_ddp, "cpu", "eager")


def compiled_functions(rank):
    for group in ("default", dist.group.WORLD.group_name):
        for function in (syncbn_forward, syncbn_forward_):
            compiled = torch.compile(function, fullgraph=True)
            x = column([2 * rank], "cpu")
            with torch.inference_mode():
                assert_values(
                    compiled(x.clone(), None, None, None, None, group=group), [2 * rank - 1]
                )


def compiled_default_group(rank):
    def backend(graph, inputs):
        (call,) = (node for node in graph.graph.nodes if "syncbn" in str(node.target))
        assert dist.group.WORLD.group_name in call.args
        return graph

    compiled = torch.compile(syncbn_forward, fullgraph=True, backend=backend)
    y = compiled(column([2 * rank], "cpu"), None, None, None, None, group="default")
    assert_values(y, [2 * rank - 1])


def test_compiler_is_told_the_default_groups_own_name(ranks):
    ranks.run(2, compiled_default_group)


def test_compiled_in_inference_mode(ranks):
    ranks.run(2, compiled_functions)


def made_before_the_group(rank, saved, traced):
    exported, *scripted = (io.BytesIO(data) for data in saved)
    compiled = torch.compile(SyncBatchNorm(1), fullgraph=True)
    models = [torch.export.load(exported).module(), *(torch.jit.load(file) for file in scripted)]
    for model in (*models, compiled, pickle.loads(traced)):
        assert_values(model(column([2 * rank] * 2, "cpu")), [2 * rank - 1] * 2)


def test_model_made_before_the_group_still_synchronizes(ranks):
    layer, x = SyncBatchNorm(1), column([1, 2], "cpu")
    files = [io.BytesIO() for _ in range(3 if HAS_TORCHSCRIPT else 1)]
    torch.export.save(torch.export.export(layer, (x,)), files[0])
    if HAS_TORCHSCRIPT:
        torch.jit.save(torch.jit.script(layer), files[1])
        torch.jit.save(torch.jit.trace(layer, x, check_trace=False), files[2])
    torch.compile(layer, fullgraph=True)(x)  # leaves a graph in the cache that the ranks share
    traced = pickle.dumps(torch.fx.symbolic_trace(nn.Sequential(layer)))
    ranks.run(2, made_before_the_group, [file.getvalue() for file in files], traced)


def exported_within_the_group(rank, folder, strict):
    program = torch.export.export(SyncBatchNorm(1), (column([1, 2], "cpu"),), strict=strict)
    assert_values(program.module()(column([2 * rank] * 2, "cpu")), [2 * rank - 1] * 2)
    torch.export.save(program, folder / f"{rank}.pt2")


@pytest.mark.parametrize("strict", [False, True])
def test_model_exported_within_a_group_also_runs_without_one(ranks, tmp_path, strict):
    ranks.run(2, exported_within_the_group, tmp_path, strict)
    model = torch.export.load(tmp_path / "0.pt2").module()
    assert_values(model(column([0, 2], "cpu")), [-1, 1])
