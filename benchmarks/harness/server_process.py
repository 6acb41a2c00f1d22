"""Starts encoding-server and talks to it, for its benchmark and its tests."""

import http.client
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from encoding_ops.serving import _DATATYPES as DATATYPES

BUILT = Path(__file__).parents[2] / "build" / "server" / "encoding-server"
PROGRAM = Path(os.environ.get("ENCODING_SERVER", BUILT))
JSON_LENGTH = "Inference-Header-Content-Length"
DTYPES = {name: dtype for dtype, name in DATATYPES.items()}


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    method: str = "POST"

    def send(self, connection: http.client.HTTPConnection) -> "Response":
        connection.request(self.method, self.path, self.body, self.headers)
        return Response.read(connection)


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes
    json_length: int

    @staticmethod
    def read(connection: http.client.HTTPConnection) -> "Response":
        response = connection.getresponse()
        body = response.read()
        return Response(response.status, body, int(response.getheader(JSON_LENGTH, len(body))))

    def json(self) -> dict[str, Any]:
        return json.loads(self.body[: self.json_length])

    def outputs(self) -> dict[str, Tensor]:
        assert self.status == 200, self.body
        tensors, start = {}, self.json_length
        for output in self.json()["outputs"]:
            dtype = DTYPES[output["datatype"]]
            if "data" in output:
                values = [float(x) if isinstance(x, str) else x for x in output["data"]]
                flat = torch.tensor(values, dtype=dtype)
            else:
                size = output["parameters"]["binary_data_size"]
                data, start = bytearray(self.body[start : start + size]), start + size
                flat = torch.frombuffer(data, dtype=dtype) if size else torch.empty(0, dtype=dtype)
            tensors[output["name"]] = flat.reshape(output["shape"])
        return tensors


def infer_request(model: str, inputs: Mapping[str, Tensor], binary: bool = True) -> Request:
    entries, data = [], b""
    for name, tensor in inputs.items():
        entry: dict[str, object] = {
            "name": name,
            "datatype": DATATYPES[tensor.dtype],
            "shape": list(tensor.shape),
        }
        flat = tensor.detach().cpu().flatten()
        if binary:
            entry["parameters"] = {"binary_data_size": flat.nbytes}
            data += flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        else:
            entry["data"] = flat.tolist()
        entries.append(entry)
    text = json.dumps({"inputs": entries, "parameters": {"binary_data_output": binary}}).encode()
    headers = {JSON_LENGTH: str(len(text))} if binary else {}
    return Request(f"/v2/models/{model}/infer", text + data, headers)


def connect(address: str) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection(address, timeout=120))


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[str]
    address: str
    log: Path

    def ask(self, request: Request) -> Response:
        with connect(self.address) as connection:
            return request.send(connection)

    def get(self, path: str) -> Response:
        return self.ask(Request(path, method="GET"))

    def memory_bytes(self, kind: str = "VmRSS") -> int:
        """Resident now, or at the peak for "VmHWM"."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.findall(rf"{kind}:\s*(\d+)", status)[0])


@contextmanager
def serving(models: Mapping[str, Path], *flags: object) -> Iterator[Server]:
    """A server on a free port of the loopback address."""
    named = [f"--model={name}={path}" for name, path in models.items()]
    command = [str(PROGRAM), *named, "--port=0", *map(str, flags)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            assert process.stdout is not None
            greeting = process.stdout.readline().strip()
            if not greeting:
                raise RuntimeError(f"the server did not start: {Path(log.name).read_text()}")
            yield Server(process, greeting.removeprefix("listening on http://"), Path(log.name))
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
