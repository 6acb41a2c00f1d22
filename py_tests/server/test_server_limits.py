"""The configurable limits."""

import gzip
import http.client
import json
import socket
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from served_models import expand_request, needs_server, scripted
from server_process import Request, Response, connect, infer_request, serving
from slow_client import begin, finish, leave_unread, trickle, wait_until
from support import needs_torchscript

pytestmark = [needs_server, needs_torchscript]

BODY_BYTES = 1000
SMALL = infer_request("echo", {"x": torch.ones(2)}, binary=False)


@pytest.fixture(scope="module")
def strict(scripts):
    limits = [f"--max-body-bytes={BODY_BYTES}", "--max-tensor-bytes=64", "--max-nesting=5"]
    with serving(scripts, *limits, "--max-response-bytes=1000") as started:
        yield started


@pytest.fixture(scope="module")
def one_place(scripts):
    with serving(scripts, "--workers=1", "--max-queue=0") as started:
        yield started


@pytest.fixture(scope="module")
def impatient(scripts):
    with serving(scripts, "--workers=1", "--max-queue=0", "--transfer-timeout=1") as started:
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


@pytest.mark.parametrize(("binary", "count"), [(True, 187), (False, 29)], ids=["binary", "json"])
def test_response_size(strict, binary, count):
    response = strict.ask(expand_request(count, binary))
    assert response.outputs()["OUTPUT__0"].tolist() == [1] * count
    assert len(response.body) <= 1000
    assert strict.ask(expand_request(count + 1, binary)).status == 413


@pytest.mark.parametrize("count", [2**26, 2**40, 2**62])
def test_large_response_is_refused_before_it_is_copied(server, count):
    """Had the larger ones been copied, the allocator would have refused them with a 400."""
    response = server.ask(expand_request(count))
    assert response.status == 413
    assert "output 'OUTPUT__0' takes the response over 268435456" in response.json()["error"]


def test_output_that_is_not_requested_does_not_count(server):
    document = json.loads(expand_request(2**40, binary=False).body)
    body = json.dumps(document | {"outputs": [{"name": "OUTPUT__1"}]}).encode()
    assert server.ask(Request("/v2/models/expand/infer", body)).outputs() == {"OUTPUT__1": 2**40}


@pytest.mark.parametrize(
    ("sizes", "status"), [([8000] * 8, 200), ([8200], 400), ([8000] * 9, 400)], ids=str
)
def test_header_size(server, sizes, status):
    headers = {f"Padding-{i}": "a" * size for i, size in enumerate(sizes)}
    assert server.ask(replace(SMALL, headers=headers)).status == status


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


def test_request_keeps_its_place_until_its_reply_is_read(one_place):
    with connect(one_place.address) as connection:
        unread = leave_unread(connection, expand_request(10**7))
        assert unread.status == 200
        assert one_place.ask(SMALL).status == 503
        assert len(unread.read()) > 4 * 10**7
        assert one_place.ask(SMALL).status == 200


def test_place_is_free_once_the_reply_is_read(one_place):
    requests = [SMALL, expand_request(10**5)] * 100
    assert {one_place.ask(request).status for request in requests} == {200}


def test_slow_reader_is_cut_off(impatient):
    with connect(impatient.address) as connection:
        unread = leave_unread(connection, expand_request(5 * 10**7))
        with pytest.raises(http.client.IncompleteRead):  # noqa: PT012
            wait_until(lambda: unread.read(2**17) and impatient.ask(SMALL).status == 200)
            unread.read()


@pytest.mark.parametrize("part", ["headers", "body"])
def test_slow_request_is_refused(impatient, part):
    with connect(impatient.address) as connection:
        connection.send(f"POST {SMALL.path} HTTP/1.1\r\nContent-Length: 9999\r\n".encode())
        connection.send(b"\r\n" if part == "body" else b"Padding:")
        trickle(connection)
        with connection.sock.makefile("rb") as replies:
            reply = replies.read()
        assert reply.startswith(b"HTTP/1.1 408")
        assert b"--transfer-timeout" in reply
        assert impatient.ask(SMALL).status == 200


class Announce(torch.nn.Module):
    def forward(self, x: torch.Tensor):
        print(int(x))
        return x


def test_request_whose_client_has_left_does_not_run(tmp_path):
    left, stays = (infer_request("m", {"x": torch.tensor(number)}) for number in (1, 2))
    with serving(scripted(tmp_path, m=Announce())) as server:
        with connect(server.address) as connection:
            begin(connection, left)
            # The body and the end of the connection then arrive in one packet.
            connection.sock.send(left.body, socket.MSG_MORE)
            connection.sock.shutdown(socket.SHUT_WR)
            assert Response.read(connection).status == 499
        assert server.ask(stays).status == 200
        assert server.process.stdout.readline() == "2\n"


def test_idle_connections_keep_nobody_out(server):
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(server.address)) for _ in range(100)]
        # Had one waited for another to time out, that one would be closed in the second round.
        assert {SMALL.send(connection).status for connection in connections * 2} == {200}
