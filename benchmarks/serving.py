"""Measures encoding-server on loopback. docs/serving.md describes the method."""

import argparse
import multiprocessing
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn

import encoding_ops
from encoding_ops.nn import Encoding, SyncBatchNorm
from harness.saved import Results, add_saving_arguments, cpu_model
from harness.server_process import Request, Response, Server, connect, infer_request, serving
from harness.table import Row, Table
from reporting.markdown import results_markdown

IMAGE = (1, 3, 224, 224)
CLIENTS = 8
WORKERS = 4
TURNS = 10
SOAK_REQUESTS = 20_000
SOAK_PARTS = 10


def small_network() -> nn.Module:
    """So cheap that the server's share shows."""
    return nn.Sequential(nn.AvgPool2d(8), SyncBatchNorm(3, activation="relu"), Encoding(3, 8))


def deep_ten() -> nn.Module:
    *backbone, _, _ = torchvision.models.resnet18().children()
    head = [nn.Conv2d(512, 128, 1), SyncBatchNorm(128, activation="relu"), Encoding(128, 32)]
    return encoding_ops.convert_sync_batchnorm(nn.Sequential(*backbone, *head))


def check(response: Response, expected: Tensor) -> None:
    """Two processes may choose different TF32 convolutions, whose precision is 1e-3."""
    tolerance = 1e-3 * float(expected.abs().max())
    torch.testing.assert_close(response.outputs()["OUTPUT__0"], expected, rtol=0, atol=tolerance)


def times_of(work: Callable[[], object], seconds: float) -> list[float]:
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        work()
        times.append(time.perf_counter() - start)
    return times


def forward(model: nn.Module, image: Tensor) -> None:
    model(image)
    if image.is_cuda:
        torch.cuda.synchronize()


def request_times(address: str, request: Request, seconds: float) -> list[float]:
    """On a plain socket, since an HTTP library's own time would count against the server."""
    assert request.body is not None
    headers = {**request.headers, "Host": address, "Content-Length": len(request.body)}
    lines = [f"POST {request.path} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items()), "", ""]
    message = "\r\n".join(lines).encode() + request.body

    def exchange() -> None:
        connection.sock.sendall(message)
        head = b"".join(takewhile(bytes.strip, replies))  # type: ignore[arg-type]
        assert head.startswith(b"HTTP/1.1 200"), head
        replies.read(int(re.findall(rb"\nContent-Length: (\d+)", head)[0]))

    with connect(address) as connection:
        connection.connect()
        connection.sock.settimeout(None)
        with connection.sock.makefile("rb") as replies:
            return times_of(exchange, seconds)


def library_times(address: str, request: Request, seconds: float) -> list[float]:
    with connect(address) as connection:
        return times_of(lambda: request.send(connection), seconds)


def concurrent_times(address: str, request: Request, seconds: float) -> list[list[float]]:
    """Each client is a process, so that none waits for Python's lock."""
    with multiprocessing.get_context("fork").Pool(CLIENTS) as pool:
        return pool.starmap(request_times, [(address, request, seconds)] * CLIENTS, chunksize=1)


def summary(*clients: list[float]) -> dict[str, float]:
    times = sorted(duration for client in clients for duration in client)
    return {
        "median, ms": 1000 * statistics.median(times),
        "99th percentile, ms": 1000 * times[int(0.99 * len(times))],
        "per second": sum(len(client) / sum(client) for client in clients),
    }


def speed(server: Server, name: str, model: nn.Module, device: str, seconds: float) -> Table:
    image = torch.randn(IMAGE, device=device)
    binary, text = (infer_request(name, {"input": image}, form) for form in (True, False))
    for request in [binary, text] * WORKERS:
        check(server.ask(request), model(image).cpu())
    concurrent_times(server.address, binary, seconds / 2)  # every worker warms up

    turn = seconds / TURNS
    bare: list[float] = []
    alone: dict[str, list[float]] = defaultdict(list)
    for _ in range(TURNS):  # so that a drift of the machine meets every row
        bare += times_of(lambda: forward(model, image), turn)
        alone["binary tensors, 1 client"] += request_times(server.address, binary, turn)
        alone["the same through `http.client`"] += library_times(server.address, binary, turn)
        alone["JSON tensors, 1 client"] += request_times(server.address, text, turn)
    rows = [Row("bare `forward`", {}, summary(bare))]
    for label, times in alone.items():
        added = 1000 * (statistics.median(times) - statistics.median(bare))
        rows.append(Row(label, {}, summary(times) | {"added, ms": added}))
    together = summary(*concurrent_times(server.address, binary, seconds))
    rows.insert(3, Row(f"binary tensors, {CLIENTS} clients", {}, together))
    return Table(f"`{name}`", rows)


def soak_cases(server: Server, model: nn.Module, device: str) -> list[tuple[Request, bytes | None]]:
    """Each request with its right answer, or None if it is bad."""
    cases: list[tuple[Request, bytes | None]] = []
    for side in range(56, 232, 5):
        image = torch.randn(1, 3, side, 224, device=device)
        request = infer_request("small", {"input": image})
        response = server.ask(request)
        check(response, model(image).cpu())
        cases.append((request, response.body))
    good = cases[0][0]
    assert good.body is not None
    bad = [
        replace(good, body=b'{"inputs": [', headers={}),
        replace(good, body=good.body[:-4]),
        replace(good, path="/v2/models/unknown/infer"),
        infer_request("small", {"input": torch.randn(1, 4, 224, 224)}),  # an operator refuses it
    ]
    assert len(cases) == 9 * len(bad)
    for index, request in enumerate(bad):
        cases.insert(10 * index, (request, None))
    return cases


def wrong_answers(address: str, cases: list[tuple[Request, bytes | None]], numbers: range) -> int:
    wrong = 0
    with connect(address) as connection:
        for number in numbers:
            request, answer = cases[number % len(cases)]
            response = request.send(connection)
            wrong += response.status // 100 != 4 if answer is None else response.body != answer
    return wrong


def gpu_megabytes() -> float:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return float(subprocess.check_output(query)) * 2**20 / 1e6


def soak(server: Server, model: nn.Module, device: str) -> Table:
    cases = soak_cases(server, model, device)
    share = SOAK_REQUESTS // SOAK_PARTS // CLIENTS
    rows, wrong = [], 0
    with multiprocessing.get_context("fork").Pool(CLIENTS) as pool:
        for part in range(SOAK_PARTS):
            starts = [(part * CLIENTS + client) * share for client in range(CLIENTS)]
            jobs = [(server.address, cases, range(start, start + share)) for start in starts]
            wrong += sum(pool.starmap(wrong_answers, jobs, chunksize=1))
            figures = {"wrong answers": wrong, "resident, MB": server.memory_bytes() / 1e6}
            if device == "cuda":
                figures["on the GPU, MB"] = gpu_megabytes()
            rows.append(Row(f"after {starts[-1] + share:,}", {}, figures))
    title = f"{SOAK_REQUESTS:,} requests, a tenth of them bad"
    return Table(title, rows[:1] + rows[1::2])


def measure(device: str, seconds: float, folder: Path) -> list[Table]:
    paths = {"small": folder / "small.pt", "deep-ten": folder / "deep-ten.pt"}
    for network, path in zip((small_network, deep_ten), paths.values(), strict=True):
        torch.jit.script(network().eval()).save(path)
    models = {name: torch.jit.load(path, device) for name, path in paths.items()}
    flags = [f"--device={device}", f"--workers={WORKERS}"]
    # As in one of the server's workers.
    torch.set_num_threads(max(1, torch.get_num_threads() // WORKERS))
    with torch.inference_mode(), torch.jit.optimized_execution(False):
        with serving(paths, *flags) as server:
            tables = [speed(server, name, model, device, seconds) for name, model in models.items()]
        with serving({"small": paths["small"]}, *flags) as server:
            return [*tables, soak(server, models["small"], device)]


def describe_host(device: str) -> str:
    host = f"{len(os.sched_getaffinity(0))} cores of {cpu_model()}"
    gpu = f"{torch.cuda.get_device_name()} and " if device == "cuda" else ""
    return f"{gpu}{host}, torch {torch.__version__}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=3, help="for each row")
    add_saving_arguments(parser)
    args = parser.parse_args()

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        tables = measure(args.device, args.seconds, Path(folder))
    results = Results(describe_host(args.device), args.commit, tables)
    print(results_markdown(results))
    results.save(args.output / f"serving-{args.device}.json")


if __name__ == "__main__":
    main()
