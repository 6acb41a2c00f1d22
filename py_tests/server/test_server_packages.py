"""AOTInductor packages, on each device."""

import json
import re
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

from encoding_ops.nn import ChannelNorm
from encoding_ops.serving import add_signature, package
from every_operator import EveryOperator, exported_for_any_size, random_inputs
from served_models import (
    Echo,
    damaged,
    each_form,
    eager_families,
    exported_families,
    family_inputs,
    needs_server,
    refusal_to_load,
)
from server_process import JSON_LENGTH, Request, infer_request, serving

pytestmark = needs_server
needs_torch_2_8 = pytest.mark.skipif(
    torch.__version__ < "2.8", reason="an older package neither checks inputs nor shows constants"
)

SIGNATURE = "encoding_ops.signature"
BATCH = Dim("batch", min=1, max=8)
COUNT = Dim("count", min=2, max=100)


class Halves(torch.nn.Module):
    def forward(self, pairs, gain, singles):
        return gain * pairs[1::2] + singles


class Assuming(torch.nn.Module):
    """Its sizes must be related in ways that their symbols do not show."""

    def forward(self, table, flat, pairs):
        return table.flatten() + flat, (pairs[::2] + pairs[1::2])[: table.size(0)] + table[:, 0]


class Remember(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(2, 3))

    def forward(self, x):
        difference = x - self.last
        self.last.copy_(x)
        return difference


def compiled_by_torch_alone(model, example, sizes, path):
    program = torch.export.export(model, (example,), dynamic_shapes=sizes)
    return Path(torch._inductor.aoti_compile_and_package(program, package_path=str(path)))


def metadata_of(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(next(n for n in archive.namelist() if "_metadata" in n)))


def with_metadata(path, changes, folder):
    """A copy. A value of None removes its key."""
    metadata = {k: v for k, v in (metadata_of(path) | changes).items() if v is not None}
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(folder / "edited.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, json.dumps(metadata) if "_metadata" in name else old.read(name))
    return folder / "edited.pt2"


@pytest.fixture(scope="module")
def families(served_device, tmp_path_factory):
    path = tmp_path_factory.mktemp("packages") / "families.pt2"
    package(exported_families(served_device), path)
    return path


@pytest.fixture(scope="module")
def server(served_device, families):
    with serving({"families": families}, "--device", served_device) as started:
        yield started


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    path = tmp_path_factory.mktemp("packages") / "halves.pt2"
    example, sizes = (torch.ones(8), 3, torch.ones(4)), ({0: 2 * COUNT}, None, [COUNT])
    package(torch.export.export(Halves(), example, dynamic_shapes=sizes), path)
    return path


@pytest.fixture(scope="module")
def plain(served_device, tmp_path_factory):
    path = tmp_path_factory.mktemp("packages") / "plain.pt2"
    example = torch.ones(2, 3, 4, 5, device=served_device)
    return compiled_by_torch_alone(ChannelNorm(), example, [{0: BATCH}], path)


@pytest.fixture(scope="module")
def migrated(plain):
    path = shutil.copy(plain, plain.with_name("migrated.pt2"))
    path.chmod(0o640)
    link = plain.with_name("link.pt2")
    link.symlink_to(path)
    add_signature(link, {"image": (torch.float32, [BATCH, 3, 4, 5])})
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    return path


@pytest.fixture(scope="module")
def migrated_server(served_device, migrated):
    with serving({"norm": migrated}, "--device", served_device) as started:
        yield started


@pytest.fixture(scope="module")
def transposed_and_stateful(tmp_path_factory):
    """Two faults in one, since each package takes long to compile."""
    path = tmp_path_factory.mktemp("packages") / "remember.pt2"
    return compiled_by_torch_alone(Remember(), torch.ones(3, 2).T, None, path)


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


def test_operators_error_is_passed_on(served_device, families, tmp_path):
    """The record is made to allow any sizes, and is as release 0.1.0 wrote it."""
    record = json.loads(metadata_of(families)[SIGNATURE])
    del record["is_stateless"], record["guards"]
    record["inputs"][1]["shape"][0]["symbol"] = "another batch"
    loose = with_metadata(families, {SIGNATURE: json.dumps(record)}, tmp_path)
    inputs = family_inputs()
    with serving({"m": loose}, "--device", served_device) as server:
        second = torch.cat([inputs["second"]] * 2)
        assert "correlation: expected input2" in refusal(server, "m", inputs | {"second": second})
        outputs = server.ask(infer_request("m", inputs)).outputs()
    assert_close(outputs, eager_families(inputs, served_device))


def test_package_without_a_signature_is_refused_with_the_fix(served_device, plain):
    error = refusal_to_load(plain, "--device", served_device)
    assert f'encoding_ops.serving.add_signature("{plain}", {{' in error


def test_added_signature_is_served_and_enforced(migrated_server):
    for name, image in {
        "image": torch.randn(1, 3, 4, 5),
        "INPUT__0": torch.randn(8, 3, 4, 5),
    }.items():
        outputs = migrated_server.ask(infer_request("norm", {name: image})).outputs()
        assert_close(outputs, {"OUTPUT__0": image.norm(dim=1, keepdim=True)})
    assert "at most 8" in refusal(migrated_server, "norm", {"image": torch.ones(9, 3, 4, 5)})
    assert "must be 5" in refusal(migrated_server, "norm", {"image": torch.ones(1, 3, 4, 6)})
    assert migrated_server.get("/v2/models/norm").json()["outputs"] == [
        {"name": "OUTPUT__0", "datatype": "FP32", "shape": [-1] * 4}
    ]


def test_raw_binary_request(migrated_server):
    def ask(data):
        return migrated_server.ask(Request("/v2/models/norm/infer", data, {JSON_LENGTH: "0"}))

    image = torch.randn(3, 3, 4, 5)
    response = ask(image.numpy().tobytes())
    assert "data" not in response.json()["outputs"][0]
    assert_close(response.outputs(), {"OUTPUT__0": image.norm(dim=1, keepdim=True)})
    assert "which 244 bytes of FP32 do not fill" in ask(bytes(244)).json()["error"]
    assert "at most 8" in ask(bytes(9 * 240)).json()["error"]


def assert_not_added(path, inputs, message):
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    with pytest.raises((ValueError, OSError), match=message):
        add_signature(path, inputs)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


@pytest.mark.parametrize(
    ("dtype", "shapes", "message"),
    [
        (torch.cfloat, [[8], [4]], "'0' must have a dtype"),
        (torch.float, [[Dim.AUTO], [4]], "each size of '0' must be an int"),
        (torch.float, [[-1], [4]], "each size of '0' must be an int"),
        (torch.float, [[2 * COUNT], [Dim("other")]], "need the same Dim|expected size"),
    ],
)
def test_wrong_statement_leaves_the_package_as_it_was(halves, dtype, shapes, message):
    assert_not_added(halves, {str(i): (dtype, shape) for i, shape in enumerate(shapes)}, message)


@needs_torch_2_8
def test_package_for_other_strides_gets_no_signature(transposed_and_stateful):
    assert_not_added(transposed_and_stateful, {"x": (torch.float, [2, 3])}, "unmatched stride")


def test_full_disk_leaves_the_package_as_it_was(halves, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("encoding_ops.serving._outputs_of_trial", lambda *_: [])
    monkeypatch.setattr("os.fsync", fail)
    assert_not_added(halves, {"pairs": (torch.float, [8])}, "No space")


def test_damaged_package_is_refused_and_gets_no_new_checksum(halves, tmp_path):
    path = damaged(halves, ".so", tmp_path)
    assert re.search(r"it is damaged: \S+\.so: CRC error", refusal_to_load(path))
    assert_not_added(path, {}, "is damaged")


def test_program_that_keeps_state_is_not_packaged(tmp_path):
    with pytest.raises(ValueError, match="writes to 'last'"):
        package(torch.export.export(Remember(), (torch.ones(2, 3),)), tmp_path / "m.pt2")


@needs_torch_2_8
def test_package_that_keeps_state_is_refused(transposed_and_stateful, tmp_path):
    shape = [{"symbol": "", "scale": 0, "offset": n, "least": 0, "most": n} for n in (2, 3)]
    tensors = [{"name": "x", "datatype": "FP32", "shape": shape}]
    record = json.dumps({"inputs": tensors, "outputs": tensors})
    path = with_metadata(transposed_and_stateful, {SIGNATURE: record}, tmp_path)
    assert "it writes to 'last'" in refusal_to_load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"AOTI_DEVICE_KEY": "cuda"}, "cuda, but --device is cpu"),
        ({"AOTI_MACHINE": "s390x"}, "s390x, but this is "),
        ({"AOTI_CPU_ISA": "AVX512 AMX_TILE SVE256"}, r"\w+, which this CPU lacks"),
    ],
    ids=["device", "machine", "instructions"],
)
def test_package_for_other_hardware_is_refused(halves, changes, message, tmp_path):
    path = with_metadata(halves, changes, tmp_path)
    assert re.search(f"it was compiled for {message}", refusal_to_load(path))


@pytest.mark.parametrize(
    "served_device", [pytest.param("cuda:0", marks=pytest.mark.cuda)], indirect=True
)
@pytest.mark.parametrize("step", [-10, 1, 10])
def test_package_for_another_gpu_is_refused(served_device, migrated, step, tmp_path):
    major, minor = torch.cuda.get_device_capability()
    own = 10 * major + minor
    path = with_metadata(migrated, {"AOTI_COMPUTE_CAPABILITY": str(own + step)}, tmp_path)
    error = refusal_to_load(path, "--device", served_device)
    assert f"compiled for sm_{own + step}, but cuda:0 is sm_{own}" in error


def test_what_export_has_assumed_of_the_sizes_is_checked(tmp_path):
    def inputs(rows, columns, flat, pairs):
        sizes = {"table": (rows, columns), "flat": flat, "pairs": pairs}
        return {name: torch.randn(size) for name, size in sizes.items()}

    example = tuple(inputs(3, 4, 12, 14).values())
    sizes = [[Dim.AUTO] * tensor.dim() for tensor in example]
    package(torch.export.export(Assuming(), example, dynamic_shapes=sizes), tmp_path / "m.pt2")
    with serving({"m": tmp_path / "m.pt2"}) as server:
        for good in [inputs(5, 2, 10, 12), inputs(1, 6, 6, 8)]:
            outputs = server.ask(infer_request("m", good)).outputs()
            assert_close(tuple(outputs.values()), Assuming()(**good))
        assert "satisfy Eq(flat.shape[0], table.shape[" in refusal(
            server, "m", inputs(5, 5, 12, 14)
        )
        assert "(pairs.shape[0] + 1)//2" in refusal(server, "m", inputs(3, 4, 12, 15))
        assert "table.shape[0] <" in refusal(server, "m", inputs(9, 2, 18, 8))


@pytest.mark.parametrize("is_stated", [False, True], ids=["recorded", "stated"])
def test_sizes_derived_from_one_another_are_checked(halves, is_stated, tmp_path):
    if is_stated:
        halves = with_metadata(halves, {SIGNATURE: None}, tmp_path)
        sizes = {"pairs": 2 * COUNT, "singles": COUNT}
        add_signature(halves, {name: (torch.float, [size]) for name, size in sizes.items()})
    with serving({"halves": halves}) as server:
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
