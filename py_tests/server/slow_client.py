"""Holds a request in flight, with no reliance on timing."""

import socket
import time

from server_process import Response


def begin(connection, request):
    """Sends the headers, and returns once the server has read them."""
    length = {"Content-Length": str(len(request.body)), "Expect": "100-continue"}
    connection.request("POST", request.path, headers={**request.headers, **length})
    assert connection.sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 100"


def finish(connection, request):
    connection.send(request.body)
    return Response.read(connection)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
