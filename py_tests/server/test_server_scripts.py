"""TorchScript models, on each device."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from served_models import (
    Correlate,
    each_form,
    eager_families,
    family_inputs,
    needs_server,
    scripted,
)
from server_process import DATATYPES, connect, infer_request, serving
from support import each_dtype, needs_torchscript

pytestmark = [needs_server, needs_torchscript]


@pytest.fixture(scope="module")
def server(scripts, served_device):
    with serving(scripts, "--device", served_device) as started:
        yield started


@each_form
@each_dtype
def test_every_family_gives_the_eager_result(server, served_device, dtype, binary):
    model = "families64" if dtype == torch.float64 else "families"
    for sizes in [(2, 6, 7, 9), (3, 12, 10, 5), (1, 4, 4, 0)]:
        inputs = family_inputs(*sizes, dtype)
        outputs = server.ask(infer_request(model, inputs, binary)).outputs()
        assert_close(outputs, eager_families(inputs, served_device))


@each_form
@pytest.mark.parametrize("dtype", DATATYPES, ids=DATATYPES.values())
def test_every_datatype_comes_back_exactly(server, dtype, binary):
    if dtype == torch.bool:
        values = [False, True]
    elif dtype.is_floating_point:
        info = torch.finfo(dtype)
        values = [info.min, info.max, info.tiny * info.eps, 1 / 3]
    else:
        values = [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    vector = torch.tensor(values, dtype=dtype)
    for x in (vector, vector[1], vector.expand(0, -1)):
        outputs = server.ask(infer_request("echo", {"x": x}, binary)).outputs()
        assert_close(outputs, {"OUTPUT__0": x}, rtol=0, atol=0)


def test_large_tensor_comes_back_exactly(server):
    x = torch.randn(3, 1000, 1000)
    assert torch.equal(server.ask(infer_request("echo", {"x": x})).outputs()["OUTPUT__0"], x)


def test_nested_and_strided_results_are_flattened_in_order(server):
    x = torch.randn(2, 3)
    outputs = server.ask(infer_request("nested", {"x": x})).outputs()
    assert_close(outputs, {"OUTPUT__0": x.T, "OUTPUT__1": x[0], "OUTPUT__2": x[1]})


class Negated(torch.nn.Module):
    def forward(self, x: torch.Tensor):
        return torch._neg_view(x), torch.complex(x, x).conj().imag


def test_lazily_negated_outputs_have_their_sign(served_device, tmp_path):
    with serving(scripted(tmp_path, m=Negated()), "--device", served_device) as server:
        outputs = server.ask(infer_request("m", {"x": torch.tensor([3.0])})).outputs()
    assert outputs == {"OUTPUT__0": -3, "OUTPUT__1": -3}


def test_operators_error_is_passed_on_without_the_models_source(server):
    first = torch.ones(1, 2, 4, 4)
    bad = server.ask(infer_request("correlate", {"first": first, "second": torch.ones(1, 2, 4, 5)}))
    assert bad.status == 400
    assert "correlation" in bad.json()["error"]
    assert "input2" in bad.json()["error"]
    assert "Traceback" not in bad.json()["error"]
    good = server.ask(infer_request("correlate", {"first": first, "second": first}))
    assert good.outputs()["OUTPUT__0"].max() == 3


@pytest.mark.parametrize(
    ("column", "value"), [(0, 2), (0, -1), (0, 1e6), (1, torch.nan), (3, 1e30)]
)
def test_bad_region_does_not_harm_the_next_request(server, served_device, column, value):
    good, bad = family_inputs(), family_inputs()
    bad["rois"][0, column] = bad["flow"][0, 0, 0, 0] = value
    assert server.ask(infer_request("families", bad)).status in (200, 400)
    outputs = server.ask(infer_request("families", good)).outputs()
    assert_close(outputs, eager_families(good, served_device))
    assert server.get("/v2/health/ready").status == 200


def test_concurrent_clients_get_their_serial_results(server):
    def mismatches(request, expected):
        bad = infer_request("families", family_inputs() | {"second": torch.ones(1)})
        with connect(server.address) as connection:
            answers = [(request if i % 10 else bad).send(connection) for i in range(250)]
        assert {answer.status for answer in answers[::10]} == {400}
        return sum(answer != expected for i, answer in enumerate(answers) if i % 10)

    requests = [infer_request("families", family_inputs(2, 8 + 5 * i, 20, i)) for i in range(8)]
    serial = [server.ask(request) for request in requests]
    assert {answer.status for answer in serial} == {200}
    with ThreadPoolExecutor(8) as clients:
        assert list(clients.map(mismatches, requests, serial)) == [0] * 8


def test_process_holds_no_python(server):
    mapped = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "libencoding_ops.so" in mapped
    assert "libpython" not in mapped
    assert "libtorch_python" not in mapped


class Mode(torch.nn.Module):
    def forward(self, x: torch.Tensor):
        return torch.tensor([(x + 1).is_inference(), self.training, x.is_cuda])


def test_traced_and_scripted_models_run_for_inference_on_the_device(served_device, tmp_path):
    paths = scripted(tmp_path, mode=Mode()) | {"traced": tmp_path / "traced.pt"}
    inputs = {"first": torch.ones(1, 2, 4, 4), "second": torch.ones(1, 2, 4, 4)}
    torch.jit.trace(Correlate(), tuple(inputs.values())).save(paths["traced"])
    with serving(paths, "--device", served_device) as server:
        mode = server.ask(infer_request("mode", {"x": torch.ones(1)})).outputs()["OUTPUT__0"]
        assert mode.tolist() == [True, False, served_device != "cpu"]
        assert server.ask(infer_request("traced", inputs)).outputs()["OUTPUT__0"].max() == 3


def stream_id(x: torch.Tensor):
    return torch.tensor(torch.cuda.current_stream(x.device).id())


class StreamId(torch.nn.Module):
    def forward(self, x: torch.Tensor):
        return torch.stack([stream_id(x), torch.jit.wait(torch.jit.fork(stream_id, x))])


@pytest.mark.cuda
def test_each_worker_has_its_own_stream_which_forks_share(tmp_path):
    with serving(scripted(tmp_path, id=StreamId()), "--device=cuda:0", "--workers=3") as server:
        requests = [infer_request("id", {"x": torch.ones(1)})] * 400
        with ThreadPoolExecutor(8) as clients:
            answers = list(clients.map(server.ask, requests))
    streams = {int(each) for answer in answers for each in answer.outputs()["OUTPUT__0"]}
    assert len(streams) == 3
    assert torch.cuda.default_stream().stream_id not in streams


class Lookup(torch.nn.Module):
    def forward(self, table: torch.Tensor, rows: torch.Tensor):
        return table[rows]


@pytest.mark.cuda
def test_health_fails_once_a_kernel_has_asserted(tmp_path):
    with serving(scripted(tmp_path, lookup=Lookup()), "--device=cuda:0") as server:
        inputs = {"table": torch.ones(3), "rows": torch.tensor([7])}
        response = server.ask(infer_request("lookup", inputs))
        assert response.status == 500
        assert "the GPU has failed" in response.json()["error"]
        assert server.get("/v2/health/live").status == 503
