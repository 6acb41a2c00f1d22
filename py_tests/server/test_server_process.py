"""The command line, the log, stopping, and the pages that describe them."""

import re
import signal
import socket
import subprocess
from contextlib import suppress

import pytest
import torch

from report import SERVING_PAGE, current_page
from served_models import expand_request, needs_server, scripted
from server_process import PROGRAM, Request, connect, infer_request, serving
from slow_client import begin, finish, leave_unread, trickle, wait_until
from support import ROOT, attempt, failure_of, needs_torchscript, run, run_python

pytestmark = needs_server

SMALL = infer_request("echo", {"x": torch.ones(2)})


def test_help_and_manual_list_the_same_flags():
    documented = re.findall(r"^\| `(--[a-z-]+)", SERVING_PAGE.read_text(), re.MULTILINE)
    listed = re.findall(r"^ +(?:-h, *)?(--[a-z-]+)", run(PROGRAM, "--help"), re.MULTILINE)
    assert sorted(listed) == sorted(documented)


def test_tables_are_made_from_the_saved_results():
    assert SERVING_PAGE.read_text() == current_page(SERVING_PAGE), "run benchmarks/report.py"


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("", 2, "--model is required"),
        ("--model m.pt", 2, "--model must be NAME=PATH"),
        ("--model a/b=m.pt", 2, "a model's name may hold"),
        ("--model a=m.pt --model a=m.pt", 2, "two models are named 'a'"),
        ("--model a=m.pt --port 65536", 2, "not in range 0 to 65535"),
        ("--model a=m.pt --workers=2x", 2, "--workers: Value 2x"),
        ("--model a=m.pt --verbose", 2, "not expected: --verbose"),
        ("--model a=m.pt --device cuda:99", 1, "--device is 'cuda:99', but torch finds only cpu"),
        ("--model a=missing.pt", 1, "cannot load missing.pt: there is no such file"),
    ],
)
def test_bad_command_line(arguments, code, message, tmp_path):
    result = attempt(PROGRAM, *arguments.split(), cwd=tmp_path)
    assert result.returncode == code
    assert message in result.stderr


@needs_torchscript
def test_listens_on_loopback_and_shares_no_port(server, scripts):
    host, port = server.address.split(":")
    assert host == "127.0.0.1"
    error = failure_of(PROGRAM, f"--model=a={scripts['echo']}", f"--port={port}")
    assert f"cannot listen on 127.0.0.1 port {port}" in error


@needs_torchscript
def test_log_has_one_line_for_each_request(scripts):
    with serving(scripts) as server:
        server.ask(SMALL)
        server.get("/v2/models/two%0Alines")
        good, bad = server.log.read_text().splitlines()
    assert re.fullmatch(r"[\d-]+T[\d:]+Z 127.0.0.1 POST /v2/models/echo/infer 200 [\d.]+ms -", good)
    assert re.search(r"GET /v2/models/two%0Alines 404 \S+ there is no model 'two lines'$", bad)


class Chatter(torch.nn.Module):
    def forward(self, x: torch.Tensor):
        print("a".ljust(5000))
        return x


@needs_torchscript
def test_output_that_nobody_reads_is_dropped_and_counted(tmp_path):
    command = [PROGRAM, f"--model=m={scripted(tmp_path, m=Chatter())['m']}", "--port=0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    request = infer_request("m", {"x": torch.ones(1)})
    health = Request("/v2/health/live?" + "a" * 900, method="GET")
    with subprocess.Popen(command, **pipes) as process:
        try:
            with connect(process.stdout.readline().decode().split("//")[1].strip()) as connection:
                assert {each.send(connection).status for each in [request, health] * 200} == {200}
                process.stderr.read1(2**20)
                health.send(connection)
                assert re.fullmatch(
                    rb"\d+ bytes of output were dropped\n", process.stderr.readline()
                )
                assert b"GET /v2/health/live" in process.stderr.readline()
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


def is_closed(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) != 0


@needs_torchscript
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=lambda stop: stop.name)
def test_signal_closes_the_port_and_finishes_the_request_in_flight(scripts, stop):
    x = torch.randn(1_000_000)
    request = infer_request("echo", {"x": x})
    with serving(scripts) as server:
        with connect(server.address) as connection:
            begin(connection, request)
            server.process.send_signal(stop)
            wait_until(lambda: is_closed(server.address))
            assert torch.equal(finish(connection, request).outputs()["OUTPUT__0"], x)
        assert server.process.wait(30) == 0


@needs_torchscript
def test_slow_clients_do_not_hold_up_a_shutdown(scripts):
    with (
        serving(scripts, "--shutdown-timeout=1", "--transfer-timeout=1000") as server,
        connect(server.address) as sender,
        connect(server.address) as reader,
    ):
        begin(sender, infer_request("echo", {"x": torch.ones(1000)}))
        assert leave_unread(reader, expand_request(10**7)).status == 200
        server.process.terminate()
        with suppress(ConnectionError):
            trickle(sender)
        assert server.process.wait(30) == 0
        assert "cutting off 2 connections" in server.log.read_text()


class Endless(torch.nn.Module):
    def forward(self, x: torch.Tensor):
        print("running")
        while bool(x > 0):
            x = x.abs()
        return x


@needs_torchscript
def test_model_that_never_returns_does_not_hold_up_a_shutdown(tmp_path):
    request = infer_request("m", {"x": torch.ones(1)})
    with (
        serving(scripted(tmp_path, m=Endless()), "--shutdown-timeout=0") as server,
        connect(server.address) as connection,
    ):
        connection.request("POST", request.path, request.body, request.headers)
        assert server.process.stdout.readline() == "running\n"
        server.process.terminate()
        assert server.process.wait(30) == 0


@needs_torchscript
def test_second_signal_does_not_wait(scripts):
    with serving(scripts) as server, connect(server.address) as connection:
        begin(connection, SMALL)
        server.process.terminate()
        wait_until(lambda: is_closed(server.address))
        server.process.terminate()
        assert server.process.wait(30) == -signal.SIGTERM


@needs_torchscript
def test_demos_model_is_served(tmp_path):
    pytest.importorskip("tritonclient.http")
    run_python(ROOT / "examples/train_textures.py", "--output", tmp_path, "--steps", 10)
    files = [tmp_path / "model.pt", tmp_path / "held_out.pt"]
    assert "Python agree" in run_python(ROOT / "examples/query_server.py", PROGRAM, *files)
