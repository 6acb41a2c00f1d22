"""Holds a request in flight, with no reliance on timing."""

import select
import socket
import time

from server_process import Response


def begin(connection, request):
    """Sends the headers, and returns once the server has read them."""
    length = {"Content-Length": str(len(request.body)), "Expect": "100-continue"}
    connection.request("POST", request.path, headers={**request.headers, **length})
    assert connection.sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 100"


def trickle(connection):
    """Sends a byte at a time, too often to count as silent, until the server answers or closes."""
    while not select.select([connection.sock], [], [], 0.1)[0]:
        connection.sock.send(b" ")


def leave_unread(connection, request):
    """Returns the response once its headers have come."""
    connection.request("POST", request.path, request.body, request.headers)
    return connection.getresponse()


def finish(connection, request):
    connection.send(request.body)
    return Response.read(connection)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
