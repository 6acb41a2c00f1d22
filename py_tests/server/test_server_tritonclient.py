"""The protocol, as NVIDIA's client speaks it."""

import numpy as np
import pytest
import torch

import encoding_ops
from served_models import each_form, eager_families, family_inputs, needs_server
from support import needs_torchscript

triton = pytest.importorskip("tritonclient.http")
utils = pytest.importorskip("tritonclient.utils")
pytestmark = [needs_server, needs_torchscript]


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as connected:
        yield connected


def as_input(name, array, binary=True):
    tensor = triton.InferInput(name, array.shape, utils.np_to_triton_dtype(array.dtype))
    tensor.set_data_from_numpy(array, binary_data=binary)
    return tensor


def test_health(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("echo")
    assert not client.is_model_ready("unknown")


def test_metadata(client):
    assert client.get_server_metadata() == {
        "name": "encoding-server",
        "version": encoding_ops.__version__,
        "extensions": ["binary_tensor_data"],
    }
    unknown = {"datatype": "", "shape": [-1]}
    assert client.get_model_metadata("optionals") == {
        "name": "optionals",
        "platform": "pytorch_torchscript",
        "inputs": [{"name": "x", **unknown}, {"name": "shift", **unknown}],
        "outputs": [{"name": "OUTPUT__0", **unknown}, {"name": "OUTPUT__1", **unknown}],
    }


def test_binary_and_json_tensors_mix_in_any_order(client):
    inputs = family_inputs()
    tensors = [as_input(name, x.numpy(), i % 2 == 0) for i, (name, x) in enumerate(inputs.items())]
    forms = {"kept": True, "pooled": False, "syncbn": True}
    wanted = [triton.InferRequestedOutput(name, binary) for name, binary in forms.items()]
    result = client.infer("families", tensors[::-1], outputs=wanted, request_id="seven")

    assert result.get_response()["id"] == "seven"
    sent = [(entry["name"], "data" not in entry) for entry in result.get_response()["outputs"]]
    assert sent == list(forms.items())
    expected = eager_families(inputs, "cpu")
    for name in forms:
        torch.testing.assert_close(torch.tensor(result.as_numpy(name)), expected[name])


@pytest.mark.parametrize("datatype", ["BOOL", "UINT8", "INT32", "INT64", "FP16", "BF16", "FP64"])
def test_datatypes(client, datatype):
    array = np.arange(6).reshape(2, 3).astype(utils.triton_to_np_dtype(datatype))
    tensor = triton.InferInput("x", array.shape, datatype)
    tensor.set_data_from_numpy(array)
    result = client.infer("echo", [tensor])
    assert result.get_output("OUTPUT__0")["datatype"] == datatype
    assert result.as_numpy("OUTPUT__0").tolist() == array.tolist()


@each_form
def test_non_finite_numbers(client, binary):
    array = np.float32([np.nan, np.inf, -np.inf, 0.1])
    wanted = [triton.InferRequestedOutput("OUTPUT__0", binary)]
    result = client.infer("echo", [as_input("x", array, binary)], outputs=wanted)
    np.testing.assert_array_equal(result.as_numpy("OUTPUT__0"), array)


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compressed_request(client, algorithm):
    array = np.arange(1000, dtype=np.float32)
    result = client.infer(
        "echo",
        [as_input("x", array)],
        request_compression_algorithm=algorithm,
        response_compression_algorithm=algorithm,
    )
    np.testing.assert_array_equal(result.as_numpy("OUTPUT__0"), array)


@pytest.mark.parametrize(
    ("model", "elements", "message"),
    [("unknown", 1, "there is no model 'unknown'"), ("echo", 2**24 + 1, "--max-body-bytes")],
)
def test_client_sees_the_error_and_goes_on(client, model, elements, message):
    with pytest.raises(utils.InferenceServerException, match=message):
        client.infer(model, [as_input("x", np.zeros(elements, np.float32))])
    assert client.infer("echo", [as_input("x", np.float32([4]))]).as_numpy("OUTPUT__0") == 4
