"""The configurable limits."""

import gzip
import json
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from served_models import needs_server
from server_process import Request, Response, connect, infer_request, serving
from slow_client import begin, finish, wait_until
from support import needs_torchscript

pytestmark = [needs_server, needs_torchscript]

BODY_BYTES = 1000
SMALL = infer_request("echo", {"x": torch.ones(2)}, binary=False)


@pytest.fixture(scope="module")
def strict(scripts):
    limits = [f"--max-body-bytes={BODY_BYTES}", "--max-tensor-bytes=64", "--max-nesting=5"]
    with serving({"echo": scripts["echo"]}, *limits) as started:
        yield started


@pytest.mark.parametrize(
    "encode",
    [
        lambda body: replace(SMALL, body=body),
        lambda body: replace(SMALL, body=iter([body[:500], body[500:]])),
        lambda body: Request(SMALL.path, gzip.compress(body), {"Content-Encoding": "gzip"}),
    ],
    ids=["plain", "chunked", "compressed"],
)
def test_body_size(strict, encode):
    with connect(strict.address) as connection:
        refused = encode(SMALL.body.ljust(BODY_BYTES + 1)).send(connection)
        assert refused.status == 413
        assert f"larger than {BODY_BYTES} bytes" in refused.json()["error"]
        assert encode(SMALL.body.ljust(BODY_BYTES)).send(connection).status == 200


def test_large_body_is_refused_before_it_is_sent(strict):
    with connect(strict.address) as connection:
        connection.request("POST", SMALL.path, headers={"Content-Length": str(10**12)})
        assert Response.read(connection).status == 413


def test_tensor_size(strict):
    assert strict.ask(infer_request("echo", {"x": torch.ones(16)})).status == 200
    assert strict.ask(infer_request("echo", {"x": torch.ones(17)})).status == 413


@pytest.mark.parametrize(("data", "status"), [([[1]], 200), ([[[1]]], 400)])
def test_nesting(strict, data, status):
    entry = {"name": "x", "datatype": "FP32", "shape": torch.tensor(data).shape, "data": data}
    assert (
        strict.ask(Request(SMALL.path, json.dumps({"inputs": [entry]}).encode())).status == status
    )


def test_queue(scripts):
    with serving(scripts, "--workers=1", "--max-queue=2") as server, ExitStack() as stack:
        connections = [stack.enter_context(connect(server.address)) for _ in range(4)]
        for connection in connections:
            begin(connection, SMALL)
        wait_until(lambda: " 503 " in server.log.read_text())
        assert "--max-queue" in server.ask(SMALL).json()["error"]
        assert server.get("/v2/health/live").status == 200
        statuses = sorted(finish(connection, SMALL).status for connection in connections)
        assert statuses == [200, 200, 200, 503]
        assert server.ask(SMALL).status == 200


def test_idle_connections_keep_nobody_out(server):
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(server.address)) for _ in range(100)]
        # Had one waited for another to time out, that one would be closed in the second round.
        assert {SMALL.send(connection).status for connection in connections * 2} == {200}
