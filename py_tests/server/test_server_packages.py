"""AOTInductor packages, on each device."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

from encoding_ops.serving import package
from every_operator import EveryOperator, exported_for_any_size, random_inputs
from served_models import (
    Correlate,
    Echo,
    each_form,
    eager_families,
    exported_families,
    family_inputs,
    needs_server,
)
from server_process import infer_request, serving

pytestmark = needs_server
reads_plain_packages = pytest.mark.skipif(
    torch.__version__ < "2.8", reason="an older archive format"
)


class Halves(torch.nn.Module):
    def forward(self, pairs, gain, singles):
        return gain * pairs[1::2] + singles


@pytest.fixture(scope="module")
def server(served_device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    package(exported_families(served_device), folder / "families.pt2")
    with serving({"families": folder / "families.pt2"}, "--device", served_device) as started:
        yield started


def refusal(server, model, inputs):
    response = server.ask(infer_request(model, inputs))
    assert response.status == 400
    return response.json()["error"]


@each_form
@pytest.mark.parametrize("sizes", [(2, 6, 7, 9), (3, 12, 10, 5), (1, 4, 4, 0)], ids=str)
def test_every_family_gives_the_eager_result(server, served_device, sizes, binary):
    inputs = family_inputs(*sizes)
    outputs = server.ask(infer_request("families", inputs, binary)).outputs()
    assert_close(outputs, eager_families(inputs, served_device))


@pytest.mark.filterwarnings("ignore:.*assigned during export")  # the pyramid's maps
def test_every_operator_gives_the_eager_result_after_bad_requests(served_device, tmp_path):
    model = EveryOperator().to(served_device)
    package(exported_for_any_size(model, served_device), tmp_path / "model.pt2")
    with serving({"model": tmp_path / "model.pt2"}, "--device", served_device) as server:
        for column, value in [(0, 2), (0, -1), (0, 1e6), (1, torch.nan), (2, torch.inf), (3, 1e30)]:
            bad = random_inputs()
            bad["rois"][0, column] = bad["flow"][0, 0, 0, 0] = value
            assert server.ask(infer_request("model", bad)).status == 200
        for sizes in [(2, 8, 8, 2), (3, 12, 10, 5)]:
            inputs = random_inputs(*sizes, served_device)
            outputs = server.ask(infer_request("model", inputs)).outputs()
            assert_close(outputs, model(**inputs), check_device=False)


def test_metadata_has_the_recorded_signature(server):
    metadata = server.get("/v2/models/families").json()
    assert metadata["platform"] == "pytorch_aotinductor"
    assert [entry["name"] for entry in metadata["inputs"]] == list(family_inputs())
    assert metadata["inputs"][3] == {"name": "rois", "datatype": "FP32", "shape": [-1, 5]}
    assert metadata["outputs"][4] == {"name": "kept", "datatype": "INT64", "shape": [-1]}


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("first", torch.ones(2, 4, 6, 7).half(), "'first' must be FP32, but is FP16"),
        ("rois", torch.ones(45), "'rois' must have the shape [-1, 5], but has [45]"),
        ("first", torch.ones(2, 3, 6, 7), "dimension 1 of input 'first' must be 4, but is 3"),
        ("first", torch.ones(9, 4, 6, 7), "must be at most 8, but is 9"),
        ("first", torch.ones(2, 4, 2, 7), "must be at least 3, but is 2"),
        ("scores", torch.ones(8), "must be 9 to agree with dimension 0 of input 'rois', but is 8"),
    ],
)
def test_inputs_that_it_was_not_compiled_for_are_refused(server, name, tensor, message):
    assert message in refusal(server, "families", family_inputs() | {name: tensor})


def test_concurrent_clients_get_their_serial_results(server):
    requests = [infer_request("families", family_inputs(2, 8 + 5 * i, 20, i)) for i in range(8)]
    serial = [server.ask(request) for request in requests]
    assert {answer.status for answer in serial} == {200}
    with ThreadPoolExecutor(8) as clients:
        assert list(clients.map(server.ask, requests * 50)) == serial * 50


@reads_plain_packages
def test_package_from_torch_alone_is_served_and_survives_errors(tmp_path):
    first, second = torch.randn(2, 2, 2, 4, 5).unbind()
    sizes = [{0: Dim.AUTO, 3: Dim.AUTO}] * 2
    program = torch.export.export(Correlate(), (first, second), dynamic_shapes=sizes)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    with serving({"plain": path}) as server:
        assert "encoding_ops.serving.package" in server.log.read_text()
        inputs = {"INPUT__0": first, "INPUT__1": second}
        for message, tensor in {
            "must be FP32, but is FP16": second.half(),
            "must have the shape [-1, 2, 4, -1]": second[0],
            "must be 4, but is 3": second[:, :, 1:],
        }.items():
            assert message in refusal(server, "plain", inputs | {"INPUT__1": tensor})
        assert "correlation: " in refusal(server, "plain", inputs | {"INPUT__1": second[:1]})
        for batch in (2, 1):
            inputs = {"INPUT__0": first[:batch], "INPUT__1": second[:batch]}
            outputs = server.ask(infer_request("plain", inputs)).outputs()
            assert_close(outputs, {"OUTPUT__0": Correlate()(*inputs.values())})


@reads_plain_packages
def test_package_for_other_strides_is_refused(tmp_path):
    example = torch.ones(1, 2, 4, 5).contiguous(memory_format=torch.channels_last)
    program = torch.export.export(Correlate(), (example, example.clone()))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    with pytest.raises(RuntimeError, match="INPUT__0 was not contiguous"), serving({"m": path}):
        pass


def test_sizes_derived_from_one_another_are_checked(tmp_path):
    count = Dim("count", min=2, max=100)
    example = (torch.ones(8), 3, torch.ones(4))
    program = torch.export.export(Halves(), example, dynamic_shapes=({0: 2 * count}, None, [count]))
    package(program, tmp_path / "halves.pt2")
    with serving({"halves": tmp_path / "halves.pt2"}) as server:
        inputs = {"pairs": torch.arange(6.0), "singles": torch.ones(3)}
        outputs = server.ask(infer_request("halves", inputs)).outputs()
        assert outputs["OUTPUT__0"].tolist() == [4, 10, 16]
        assert "a multiple of 2" in refusal(server, "halves", inputs | {"pairs": torch.ones(7)})
        assert "must be 3 to agree" in refusal(
            server, "halves", inputs | {"singles": torch.ones(6)}
        )


@pytest.mark.parametrize(
    ("example", "message"),
    [(torch.ones(2, 3).T, "'x' must be contiguous"), (torch.ones(2).cfloat(), "'x' must be a")],
)
def test_package_refuses_what_no_request_could_match(example, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        package(torch.export.export(Echo(), (example,)), tmp_path / "echo.pt2")
