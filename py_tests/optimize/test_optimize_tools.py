"""An optimized model stays what it was, for its owner and for the tools that take models."""

import copy
import importlib
import io
import itertools
import pickle
import re
import traceback
from collections import Counter

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock

from comparing import assert_same_step, operators_run_by, with_random_norms
from encoding_ops import convert_sync_batchnorm, optimization_report, optimize, unoptimize
from support import needs_torchscript, program_saved_and_loaded, run_python, saved_and_loaded


def network():
    stem = [nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)]
    return with_random_norms(nn.Sequential(*stem, BasicBlock(4, 4))).double()


@pytest.fixture
def pair(device):
    stock = network().to(device)
    x = torch.randn(3, 3, 4, 4, dtype=torch.float64, device=device)
    return optimize(copy.deepcopy(stock)), stock, x


ALL_FUSED = {"1": "norm + relu", "3.bn1": "norm + relu", "3.bn2": "norm + residual + relu"}


def test_its_parts_stay_and_it_can_be_undone():
    model = network()
    model[3].bn1.eval()

    def parts():
        named = [*model.named_modules(), *model.named_parameters(), *model.named_buffers()]
        modes = [module.training for module in model.modules()]
        return [(name, id(part)) for name, part in named], modes, repr(model)

    before, classes = parts(), list(map(type, model.modules()))
    assert optimize(model) is model
    once = list(map(type, model.modules()))
    assert list(map(type, optimize(model).modules())) == once != classes
    assert parts() == before
    assert type(model[3].bn1) is nn.BatchNorm2d
    assert isinstance(model[3], BasicBlock)
    assert list(map(type, unoptimize(model).modules())) == classes
    assert parts() == before


def saved_whole(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_whole, convert_sync_batchnorm])
def test_it_stays_fused(pair, duplicate):
    optimized, stock, x = pair
    assert assert_same_step(duplicate(optimized), stock, x) == ALL_FUSED


def test_a_pickle_names_only_what_will_not_move():
    stored = pickle.dumps(optimize(network()), protocol=0)
    assert set(re.findall(rb"c(encoding_ops.*\n.*)", stored)) == {
        b"encoding_ops._optimize.classes\nrevive"
    }


def test_a_replica_uses_its_own_children(pair):
    optimized, stock, x = pair
    replica = optimized._replicate_for_data_parallel()
    replica._modules["0"] = stock[0] = nn.Conv2d(3, 4, 1).to(x)
    assert_close(replica(x), stock(x))


@pytest.mark.parametrize("name", ["0", "1", "2", "3", "3.bn2", "3.relu"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_a_later_hook_sees_and_changes_what_it_would_have(pair, name, kind):
    optimized, stock, x = pair
    for model in (optimized, stock):
        register = getattr(model.get_submodule(name), f"register_{kind}_hook")
        handle = register(lambda _, inputs, *output: (*inputs, *output)[-1].sin() * 2)
    report = assert_same_step(optimized, stock, x)
    assert report.get(name, "left: it has a hook").startswith("left: it has a hook")
    handle.remove()


def test_a_hook_on_all_modules_sees_them_all(pair):
    optimized, stock, x = pair
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(repr(m))):
        optimized(x), stock(x)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def test_later_changes_are_followed(pair):
    optimized, stock, x = pair
    for model in (optimized, stock):
        model[1].eval()
        model[3].relu = nn.ELU(0.5)
        model[3].bn1.momentum = None
        model[3].bn2 = nn.GroupNorm(2, 4).to(x)
    assert assert_same_step(optimized, stock, x) == {"1": "norm + relu", "3.bn1": "norm + elu"}
    for model in (optimized, stock):
        timm.utils.freeze(model)
    assert assert_same_step(optimized, stock, x) == {"1": "norm + relu", "3.bn1": "norm + elu"}


@pytest.mark.parametrize("count", [torch.tensor(0), torch.tensor(0.0), torch.tensor([0])], ids=str)
def test_a_batch_count_of_any_kind_and_place_goes_up(pair, count):
    optimized, stock, x = pair
    optimized[1].num_batches_tracked, stock[1].num_batches_tracked = count.clone(), count.clone()
    assert assert_same_step(optimized, stock, x)["1"] == "norm + relu"


def weight_by_property(layer):
    doubled = property(lambda self: 2 * self._parameters["weight"])
    layer.__class__ = type("Doubled", (type(layer),), {"weight": doubled})


def weight_by_attribute(layer):
    doubled = 2 * layer.weight.detach()
    del layer.weight
    layer.weight = doubled


@pytest.mark.parametrize("change", [weight_by_property, weight_by_attribute])
@pytest.mark.parametrize("index", [0, 1], ids=["convolution", "norm"])
def test_a_weight_is_read_as_the_layer_reads_it(pair, change, index):
    optimized, stock, x = pair
    change(optimized[index])
    change(stock[index])
    assert assert_same_step(optimized, stock, x) == ALL_FUSED


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("pool", "is_ours"),
    [
        (nn.MaxPool2d(3, 2, 1), True),
        (nn.MaxPool2d((2, 2)), True),
        (nn.MaxPool2d((3, 2)), False),
        (nn.MaxPool2d(2, 3), False),
        (nn.MaxPool2d(3, 2, ceil_mode=True), False),
        (nn.MaxPool2d(3, 2, dilation=2), False),
        (nn.MaxPool2d(3, 2, return_indices=True), False),
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_max_pooling(pool, is_ours, layout):
    stock = with_random_norms(nn.Sequential(nn.BatchNorm2d(16), nn.ReLU(), pool)).cuda().double()
    x = torch.randn(4, 16, 128, 130, dtype=torch.float64, device="cuda").to(memory_format=layout)
    report = assert_same_step(optimize(copy.deepcopy(stock)), stock, x)
    assert ("max_pool2d" in report) == (is_ours and layout is torch.channels_last)


@pytest.mark.parametrize("shared", ["norm", "mean"])
def test_what_is_shared_later_is_updated_in_order(shared):
    stock = BasicBlock(
        4, 4, downsample=nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Tanh())
    )
    optimized = optimize(copy.deepcopy(stock))
    for block in (optimized, stock):
        if shared == "norm":
            block.downsample[1] = block.bn2
        else:
            block.downsample[1].running_mean = block.bn2.running_mean
    assert_same_step(optimized.double(), stock.double(), torch.randn(2, 4, 3, 3).double())


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, torchvision.ops.FrozenBatchNorm2d])
@pytest.mark.parametrize("shape", [(1, 4, 3, 2), (2, 4, 1, 1), (2, 1, 3, 2), (2, 4, 1, 3)])
def test_the_layout_is_the_stock_layers(device, norm, shape):
    stock = nn.Sequential(norm(shape[1]), nn.ReLU()).to(device).eval()
    optimized = optimize(copy.deepcopy(stock))
    for order in itertools.permutations(range(4)):
        x = torch.empty_permuted(shape, order, device=device).normal_()
        with torch.no_grad():
            assert optimized(x).stride() == stock(x).stride()


def test_frozen_buffers_may_be_overwritten_before_backward():
    stock = with_random_norms(BasicBlock(4, 4, norm_layer=torchvision.ops.FrozenBatchNorm2d))
    blocks, x = (optimize(copy.deepcopy(stock)), stock), torch.randn(2, 4, 3, 3)
    for block in blocks:
        y = block(x)
        for buffer in block.buffers():
            buffer.fill_(3)
        y.sum().backward()
    assert_close(*(block.conv1.weight.grad for block in blocks))


def test_a_class_that_watches_its_subclasses_gets_none():
    class Base(nn.Sequential):
        def __init_subclass__(cls, scale=1):
            cls.scale = scale

    class Block(Base, scale=3): ...

    assert optimize(Block(nn.BatchNorm1d(2), nn.ReLU())).scale == 3


@pytest.mark.filterwarnings("ignore")
def test_a_quantizable_model_still_folds_its_norms():
    pytest.importorskip("torch.ao.quantization")
    model = optimize(torchvision.models.quantization.mobilenet_v2()).eval()
    model.fuse_model()
    assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())


def test_a_graph_break_gives_the_stock_models_graphs():
    class Break(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x

    def graphs_of(model):
        graphs = []

        def record(graph, _):
            graphs.append([node.target for node in graph.graph.nodes if node.op == "call_function"])
            return graph

        torch.compiler.reset()
        ran = operators_run_by(
            lambda: torch.compile(model, backend=record)(torch.ones(2, 3, 2, 2).double())
        )
        assert not any("syncbn" in name for name in ran)
        return graphs

    stock = network().insert(3, Break())
    assert graphs_of(optimize(copy.deepcopy(stock))) == graphs_of(stock)


def test_source_that_has_changed_or_gone_is_not_trusted(tmp_path, monkeypatch):
    source = """
from torch import nn
class Block(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x)) + self.norm(x) * 2
"""
    file = tmp_path / "edited.py"
    file.write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    block = importlib.import_module("edited").Block(nn.Identity(), nn.Identity())
    block.norm = nn.BatchNorm1d(2)
    file.write_text(source.replace("* 2", "* 30"))
    report = assert_same_step(optimize(copy.deepcopy(block)), block, torch.randn(3, 2))
    assert report == {"norm": "left: Block.forward is not what its file now says"}

    stored = pickle.dumps(optimize(network()))
    monkeypatch.setattr(BasicBlock, "forward", eval("lambda self, x: self.bn1(x)"))
    with optimization_report(loaded := pickle.loads(stored)) as report:
        loaded(torch.randn(2, 3, 4, 4).double())
    assert report["3.bn1"] == "left: BasicBlock.forward has no source to read"


def test_a_patched_class_is_read_anew(monkeypatch):
    def forward(self, x):
        return self.relu(self.bn2(x) + x)

    block = unoptimize(optimize(BasicBlock(4, 4)))
    monkeypatch.setattr(BasicBlock, "forward", forward)
    report = assert_same_step(optimize(copy.deepcopy(block)), block, torch.randn(2, 4, 3, 3))
    assert report["bn2"] == "norm + residual + relu"


def test_an_error_names_the_authors_line():
    block = optimize(BasicBlock(4, 4))
    with pytest.raises(RuntimeError, match="channels") as caught:
        block(torch.randn(2, 5, 3, 3))
    assert "out = self.conv1(x)" in [frame.line for frame in traceback.extract_tb(caught.tb)]


TOOLS = {
    "script": pytest.param(
        lambda m, _: saved_and_loaded(torch.jit.script(m)), marks=needs_torchscript
    ),
    "trace": pytest.param(
        torch.jit.trace if hasattr(torch.jit, "trace") else None, marks=needs_torchscript
    ),
    "fx": lambda model, _: torch.fx.symbolic_trace(model),
    "compile": lambda model, _: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "export": lambda model, x: program_saved_and_loaded(torch.export.export(model, (x,))).module(),
    "vmap": lambda model, _: lambda x: torch.vmap(model)(x[:, None])[:, 0],
}


@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
def test_graphs_and_transforms_get_the_stock_model(pair, tool):
    optimized, stock, x = pair
    converted = tool(optimized.eval(), x)
    assert_close(converted(x), stock.eval()(x))
    assert not any("syncbn" in name for name in operators_run_by(lambda: converted(x)))


@needs_torchscript
@pytest.mark.parametrize(
    "make",
    [
        lambda: torchvision.models.DenseNet(4, (1, 1), 8),
        lambda: convert_sync_batchnorm(timm.create_model("test_efficientnet")),
        lambda: torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
            weights_backbone=None, min_size=64
        ),
    ],
    ids=["densenet", "timm", "detector"],
)
@pytest.mark.filterwarnings("ignore:RCNN always returns")
def test_real_models_still_script(make):
    model, x = make().eval(), torch.rand(1, 3, 64, 64)
    x = list(x) if hasattr(model, "rpn") else x
    expected = torch.jit.script(model)(x)
    assert_close(torch.jit.script(optimize(model))(x), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints(pair, reentrant):
    *models, x = pair
    for model in models:
        checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).sin().sum().backward()
    assert_close(*([p.grad for p in model.parameters()] for model in models))
    assert_close(*(model.state_dict() for model in models))


def test_a_report_counts_only_its_own_block(pair):
    optimized, _, x = pair
    optimized(x)
    with optimization_report(optimized) as report:
        pass
    assert Counter(outcome[:5] for outcome in report.values()) == {"left:": 3}


RANK = """
import copy, sys, torch, torch.distributed as dist, encoding_ops
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchvision.models.resnet import BasicBlock

def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[1], mesh=mesh)
    return fully_shard(model, mesh=mesh)

def work(rank):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
    wrap = {"ddp": nn.parallel.DistributedDataParallel, "fsdp2": shard}[sys.argv[2]]
    torch.manual_seed(0)
    model = nn.Sequential(BasicBlock(4, 4), BasicBlock(4, 4)).double()
    encoding_ops.convert_sync_batchnorm(model[0])  # the other stays local
    x = torch.randn(2, 3, 4, 5, 5).double()[rank]
    optimized, results = encoding_ops.optimize(copy.deepcopy(model)), []
    with encoding_ops.optimization_report(optimized) as report:
        for each in (optimized, model):
            wrapped = wrap(each)
            wrapped(x).sin().sum().backward()
            gradients = [getattr(p.grad, "_local_tensor", p.grad) for p in each.parameters()]
            results.append((gradients, list(each.buffers())))
    torch.testing.assert_close(*results)
    assert sorted(report.values()) == ["norm + relu"] * 2 + ["norm + residual + relu"] * 2
    torch.testing.assert_close(encoding_ops.unoptimize(optimized)(x), model(x))
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
    print("done")
"""


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_it_trains_in_two_processes(tmp_path, wrapper):
    if wrapper == "fsdp2" and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch has no FSDP2 on the CPU")
    (tmp_path / "train.py").write_text(RANK)
    store = tmp_path / "store"
    output = run_python("train.py", store, wrapper, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert output.endswith("done\n")
