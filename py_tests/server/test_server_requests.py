"""What a request may hold, and what a bad one is told."""

import json
from math import inf, nan

import pytest

from served_models import needs_server
from server_process import JSON_LENGTH, Request, connect
from support import needs_torchscript

pytestmark = [needs_server, needs_torchscript]

ECHO = "/v2/models/echo/infer"
X = {"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2]}


def post(*inputs, path=ECHO, **fields):
    return Request(path, json.dumps({"inputs": inputs, **fields}).encode())


def post_binary(payload, size=8, json_length=None, **fields):
    entry = {"name": "x", "datatype": "FP32", "shape": [2], **fields}
    text = post(entry | {"parameters": {"binary_data_size": size}}).body
    return Request(ECHO, text + payload, {JSON_LENGTH: json_length or str(len(text))})


BAD_REQUESTS = {
    "malformed JSON: parse error at line 1": Request(ECHO, b'{"inputs": ['),
    "malformed JSON: parse error at line 2": Request(ECHO, b'\n{"id": "\xff"}'),
    "it holds a zero byte": Request(ECHO, post(X).body + b"\0 and anything"),
    "no input 'a b'; its inputs are": post(X | {"name": "a\0b"}),
    "number overflow": Request(ECHO, b'{"inputs": [{"data": [1e999]}]}'),
    "the request must be a JSON object": Request(ECHO, b"[]"),
    'the request has no "inputs"': Request(ECHO, b"{}"),
    '"inputs" must be an array': Request(ECHO, b'{"inputs": {"a": {"data": [1]}}}'),
    '"data" appears twice': Request(ECHO, b'{"inputs": [{"data": [1], "data": [2]}]}'),
    "nested more than 16 deep": Request(ECHO, b"[" * 1_000_000),
    "an input must be a JSON object": post([1]),
    'an input has no "name"': post({}),
    "input 'x' has no \"data\"": post({"name": "x", "datatype": "FP32", "shape": []}),
    '"id" must be a string': post(X, id=7),
    "has the datatype 'BYTES'": post(X | {"datatype": "BYTES"}),
    "each size in": post(X | {"shape": [-1]}),
    "over 16 dimensions": post(X | {"shape": [1] * 17}),
    "has the shape [3], but its data has the shape [2]": post(X | {"shape": [3]}),
    "has the shape [1], but its data has the shape [2]": post(X | {"shape": [1]}),
    "its data has the shape [2, 1]": post(X | {"shape": [1, 2], "data": [[1], [2]]}),
    "differ in length": post(X | {"shape": [2, 2], "data": [[1, 2, 3], [4]]}),
    "or depth": post(X | {"data": [1, [2]]}),
    '"data" must be an array': post(X | {"data": 2}),
    "an array of numbers": post(X | {"data": [{}, {}]}),
    "FP32, which cannot hold its element 1: null": post(X | {"data": [1, None]}),
    "FP16, which cannot hold its element 0": post(X | {"datatype": "FP16", "data": [1e5, 0]}),
    "UINT8, which cannot hold its element 1": post(X | {"datatype": "UINT8", "data": [0, -1]}),
    "INT32, which cannot hold its element 1": post(X | {"datatype": "INT32", "data": [0, 0.5]}),
    "INT64, which cannot hold its element 0": post(X | {"datatype": "INT64", "data": [2**63, 0]}),
    "BOOL, which cannot hold its element 0": post(X | {"datatype": "BOOL"}),
    'takes 8 bytes, but its "binary_data_size" is 4': post_binary(bytes(4), size=4),
    "the body has only 7 left": post_binary(bytes(7)),
    "1 bytes that belong to no input": post_binary(bytes(9)),
    "has both": post_binary(bytes(8), data=[1, 2]),
    "must be 0 or 1": post_binary(b"\1\2", size=2, datatype="BOOL"),
    "but is '9999'": post_binary(bytes(8), json_length="9999"),
    "but is '-1'": post_binary(bytes(8), json_length="-1"),
    "a raw binary request needs a package": Request(ECHO, bytes(8), {JSON_LENGTH: "0"}),
    'INT8, which cannot hold its element 0: "NaN"': post(
        X | {"datatype": "INT8", "data": [nan] * 2}
    ),
    "no input 'INPUT__1'": post(X | {"name": "INPUT__1"}),
    "no input 'y'; its inputs are 'x'": post(X | {"name": "y"}),
    "input 'x' is missing": post(),
    "input 'x' is given twice": post(X, X | {"name": "INPUT__0"}),
    "no output 'y'; its outputs are 'OUTPUT__0'": post(X, outputs=[{"name": "y"}]),
    "requested twice": post(X, outputs=[{"name": "OUTPUT__0"}] * 2),
    "not supported": post(X, outputs=[{"name": "OUTPUT__0", "parameters": {"classification": 2}}]),
    "x must be a vector": post(X | {"shape": [1, 2]}, path="/v2/models/optionals/infer"),
}
OTHER_REFUSALS = {
    "there is no model 'other'": (404, post(X, path="/v2/models/other/infer")),
    "there is no model '..'": (404, post(X, path="/v2/models/../echo/infer")),
    "no versions": (404, post(X, path="/v2/models/echo/versions/1/infer")),
    "there is no route": (404, post(X, path="/v2/repository/models/echo/load")),
    "no route /aaa": (404, post(X, path="/" + "a" * 8000)),
    "takes POST": (405, Request(ECHO, method="GET")),
    "takes GET": (405, post(X, path="/v2/health/live")),
    "only GET and POST": (405, Request(ECHO, b"{}", method="PUT")),
    "has no body": (411, Request(ECHO)),
    "--max-tensor-bytes": (413, post(X | {"shape": [2**32, 2**32]})),
    "of shape [0,1000000000000] is larger": (413, post(X | {"shape": [0, 10**12], "data": []})),
    "more than 65536 values": (413, post(X, parameters={"padding": [[]] * 70_000})),
    "too long": (414, Request("/" + "a" * 9000, method="GET")),
    "or headers": (400, Request(ECHO, b"{}", {f"Padding-{i}": "a" * 1000 for i in range(70)})),
    "not a form": (415, Request(ECHO, b"{}", {"Content-Type": "multipart/form-data; boundary=b"})),
}
REFUSALS = {message: (400, request) for message, request in BAD_REQUESTS.items()} | OTHER_REFUSALS


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_request_is_explained_and_the_next_succeeds(server, message):
    status, request = REFUSALS[message]
    with connect(server.address) as connection:
        response = request.send(connection)
        assert response.status == status
        assert message in response.json()["error"]
        assert post(X).send(connection).outputs()["OUTPUT__0"].tolist() == [1, 2]


def test_data_may_be_nested_and_come_first(server):
    rows = [[1, 2, 3], [4, 5, 6]]
    entry = {"data": rows, "shape": [2, 3], "datatype": "INT64", "name": "x", "parameters": None}
    assert server.ask(post(entry, id=None)).outputs()["OUTPUT__0"].tolist() == rows


def test_null_data_beside_binary_data_counts_as_left_out(server):
    assert server.ask(post_binary(bytes(8), data=None)).outputs()["OUTPUT__0"].tolist() == [0, 0]


def test_non_finite_numbers_travel_as_strings(server):
    data = ["NaN", "Infinity", "-Infinity", 0.5]
    assert server.ask(post(X | {"shape": [4], "data": data})).json()["outputs"][0]["data"] == data


def test_bare_non_finite_numbers_are_read_but_strings_are_left_alone(server):
    text = '\\", NaN, [Infinity\\'
    response = server.ask(post(X | {"shape": [2, 2], "data": [[nan, inf], [-inf, -0.0]]}, id=text))
    assert b'"data":["NaN","Infinity","-Infinity",-0.0]' in response.body
    assert response.json()["id"] == text


def test_optional_input_may_be_left_out(server):
    def results(*inputs):
        outputs = server.ask(post(*inputs, path="/v2/models/optionals/infer")).outputs()
        return [tensor.tolist() for tensor in outputs.values()]

    assert results(X) == [[2, 4], 3]
    assert results(X | {"name": "INPUT__1", "data": [10, 20]}, X) == [[2, 4], [11, 22]]


@pytest.mark.parametrize(
    "headers",
    [
        {"Content-Type": "application/x-www-form-urlencoded"},  # what curl --data claims
        {"Accept-Encoding": "gzip, br"},
        {"Range": "bytes=0-3"},
    ],
    ids=str,
)
def test_headers_that_change_nothing(server, headers):
    request = post(X | {"shape": [9000], "data": [1] * 9000})
    assert server.ask(Request(ECHO, request.body, headers)) == server.ask(request)
