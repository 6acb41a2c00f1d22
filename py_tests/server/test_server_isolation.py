"""Scripts that change themselves: each request must find its model as it was saved."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close
from torchvision.models.optical_flow import raft_small

from encoding_ops.nn import CorrelationPyramid, SyncBatchNorm
from served_models import needs_server, scripted
from server_process import infer_request, serving
from support import needs_torchscript, thread_count

pytestmark = [needs_server, needs_torchscript]


class Attributes(nn.Module):
    seen: list[Tensor]
    table: dict[str, tuple[list[int], int]]

    def __init__(self):
        super().__init__()
        self.calls, self.last, self.seen, self.table = 0, torch.zeros(3), [], {"a": ([1], 2)}

    def forward(self, x: Tensor):
        self.calls += 1
        self.seen.append(x)
        self.table["a"][0].append(5)
        self.table[str(self.calls)] = ([0], 0)
        before, self.last = self.last, x
        counts = self.calls + len(self.table) + sum(self.table["a"][0])
        return before + torch.stack(self.seen).sum(0) + counts


class Writes(nn.Module):
    """To its input first, which a second attempt must not see."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3), requires_grad=False)
        for name in ("total", "result", "grown", "listed"):
            self.register_buffer(name, torch.ones(3))
        self.tail = self.total[1:]

    def forward(self, x: Tensor, offset: Tensor = torch.ones(3)):  # noqa: B008
        x.mul_(2)
        self.weight.data.mul_(x)
        self.tail.add_(x[1:])
        torch.add(self.result, x, out=self.result)
        self.grown.unsqueeze_(0)
        torch._foreach_add_([self.listed, offset], [x, x])
        return self.weight + self.total + self.result + self.grown.dim() + self.listed + offset


class Statistics(nn.Module):
    """torch's schemas hide these writes."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 3, max_norm=0.1).requires_grad_(False)
        self.register_buffer("means", torch.zeros(3, 3))
        self.register_buffer("variances", torch.ones(3, 3))

    def forward(self, x: Tensor):
        before = self.table.weight[1].clone()
        self.table(torch.ones(1, dtype=torch.long, device=x.device))
        batch = torch.stack([x, x * x], 1)[None]
        nn.functional.batch_norm(batch, self.means[0], self.variances[0], training=True)
        nn.functional.instance_norm(batch, self.means[1], self.variances[1])
        torch.ops.encoding.syncbn_forward(batch, None, None, self.means[2], self.variances[2])
        return before + self.means.sum(0) + self.variances.sum(0)


class Accumulate(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.ones(3)  # tracing makes a constant of it

    def forward(self, x: Tensor):
        return self.total.add_(x).clone()


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Accumulate()

    def forward(self, x: Tensor):
        return torch.jit.wait(torch.jit.fork(self.inner, x))


STATEFUL = {
    "attributes": Attributes,
    "writes": Writes,
    "statistics": Statistics,
    "forked": Forked,
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stateful")
    traced = torch.jit.trace(Accumulate(), torch.zeros(3), check_trace=False)
    return scripted(folder, traced=traced, **{name: model() for name, model in STATEFUL.items()})


@pytest.fixture(scope="module")
def server(paths, served_device):
    with serving(paths, "--device", served_device) as started:
        yield started


@pytest.mark.parametrize("name", [*STATEFUL, "traced"])
def test_every_request_gets_what_a_newly_loaded_model_gives(server, paths, served_device, name):
    inputs = torch.randn(8, 3).unbind()
    with torch.no_grad():
        models = [torch.jit.load(paths[name], served_device) for _ in inputs]
        expected = [m(x.to(served_device, copy=True)) for m, x in zip(models, inputs, strict=True)]
    requests = [infer_request(name, {"x": x}) for x in inputs]
    with ThreadPoolExecutor(8) as clients:
        answers = [
            answer.outputs()["OUTPUT__0"] for answer in clients.map(server.ask, requests * 8)
        ]
    assert_close(answers, expected * 8, check_device=False)


class Assigns(Attributes):
    def forward(self, x: Tensor):
        self.calls += 1
        return x + self.calls


class Appends(Attributes):
    def forward(self, x: Tensor):
        self.seen.append(x)
        return x + len(self.seen)


class Inserts(Attributes):
    def forward(self, x: Tensor):
        self.table[str(len(self.table))] = ([0], 0)
        return x + len(self.table) - 1


def test_each_kind_of_change_is_noticed_on_its_own(tmp_path):
    forked = Forked()
    forked.inner = Assigns()
    models = {"assigns": Assigns(), "appends": Appends(), "inserts": Inserts(), "forked": forked}
    with serving(scripted(tmp_path, **models)) as server:
        for name in [*models] * 2:
            answer = server.ask(infer_request(name, {"x": torch.zeros(1)}))
            assert answer.outputs()["OUTPUT__0"] == 1, name


def test_raft_gives_each_client_its_own_flow(served_device, tmp_path):
    model = raft_small().eval()
    model.corr_block = CorrelationPyramid(num_levels=4, radius=3)
    paths = scripted(tmp_path, raft=model)
    pairs = torch.rand(4, 2, 1, 3, 64, 64)
    requests = [infer_request("raft", {"image1": a, "image2": b}) for a, b in pairs]
    with serving(paths, "--device", served_device) as server, ThreadPoolExecutor(8) as clients:
        serial = [server.ask(request) for request in requests]
        assert list(clients.map(server.ask, requests * 4)) == serial * 4
    if served_device == "cpu":  # on a GPU, two processes may choose different TF32 convolutions
        # Rounding depends on the number of threads, of which each worker has a quarter.
        with torch.no_grad(), thread_count(max(1, torch.get_num_threads() // 4)):
            assert_close(list(serial[0].outputs().values()), model(*pairs[0]))


class Large(nn.Module):
    """It changes itself, but only reads its large weight and statistics."""

    def __init__(self):
        super().__init__()
        self.norm = SyncBatchNorm(4)
        self.weights = torch.ones(2**24)
        self.norm.running_mean = self.weights[:4]
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x: Tensor):
        self.calls += 1
        return self.norm(x).relu_() + self.weights.sum() + self.calls


def test_weights_exist_once(scripts, tmp_path):
    def peak(path):
        with serving({"m": path}) as server, ThreadPoolExecutor(8) as clients:
            requests = [infer_request("m", {"x": torch.ones(1, 4)})] * 16
            assert {answer.status for answer in clients.map(server.ask, requests)} == {200}
            return server.memory_bytes("VmHWM")

    model = Large()
    assert (
        peak(scripted(tmp_path, m=model)["m"]) - peak(scripts["echo"]) < 1.5 * model.weights.nbytes
    )
