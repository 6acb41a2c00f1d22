"""Mutated requests, from fixed seeds. --thorough sends many more."""

import json
import random
import re
import shutil
import sys

import pytest
import torch

import encoding_ops
from served_models import family_inputs, needs_server
from server_process import DATATYPES, JSON_LENGTH, Request, infer_request
from support import ROOT, attempt, needs_torchscript, run

pytestmark = needs_server

ODD_VALUES = [None, True, 0, 1, 3, -1, 0.5, 1e30, 2**31, 2**63, 2**64, [], [[]], {}, "", "a\0b"]
ODD_VALUES += ["NaN", "Infinity", "BOOL", "INT64", "FP16", "FP64", "INPUT__0", "\ud800", "é" * 999]
ODD_HEADERS = [
    *({JSON_LENGTH: length} for length in ["0", "1", "-1", "1e3", "9" * 30, "\xff"]),
    *({"Content-Encoding": name} for name in ["gzip", "deflate", "br", "other"]),
    *({"Content-Type": name} for name in ["", "text/plain", "multipart/form-data"]),
]


@pytest.fixture
def thorough(request):
    return request.config.getoption("--thorough", False)


def seed_inputs():
    """Good requests for each of the target's three models, in the form that it reads."""
    pairs, singles = torch.arange(5, dtype=torch.int16), torch.ones(2, 2, dtype=torch.uint8)
    cases = [(0, {"x": torch.tensor([[0, 1], [1, 0]]).to(dtype)}) for dtype in DATATYPES]
    cases += [
        (0, {"INPUT__0": torch.tensor(torch.nan), "INPUT__1": pairs, "other.0": torch.ones(2, 0)}),
        (1, {"pairs": pairs, "singles": singles}),
    ]
    for model, inputs in cases:
        for binary in (True, False):
            request = infer_request("any", inputs, binary)
            length = int(request.headers.get(JSON_LENGTH, len(request.body)))
            yield bytes([model]) + request.body[:length] + b"\t" + request.body[length:]
    entry = {"data": [[1], [2]], "name": "x", "datatype": "INT8", "shape": [2, 1]}
    outputs = [{"name": "x", "parameters": {"binary_data": True}}]
    yield b"\0" + json.dumps({"id": "7", "inputs": [entry], "outputs": outputs}).encode()
    yield b"\2\tabcd"


@pytest.mark.skipif(not shutil.which("clang++"), reason="libFuzzer needs clang++")
def test_decoder_under_libfuzzer(thorough, tmp_path):
    prefix = f"-DCMAKE_PREFIX_PATH={encoding_ops.cmake_prefix_path()}"
    python = f"-DPython_EXECUTABLE={sys.executable}"
    run("cmake", ROOT / "server", prefix, python, cwd=tmp_path, CXX="clang++")
    run("cmake", "--build", tmp_path, "--target", "fuzz-requests")

    corpus, words = tmp_path / "corpus", tmp_path / "words.dict"
    corpus.mkdir()
    for number, seed in enumerate(seed_inputs()):
        (corpus / str(number)).write_bytes(seed)
    tokens = [json.dumps(value) for value in ODD_VALUES if len(str(value)) < 60]
    words.write_text("".join(f"{json.dumps(token)}\n" for token in tokens))
    runs = 1_000_000 if thorough else 10_000
    flags = ["-seed=1", f"-runs={runs}", "-max_len=1000", f"-dict={words}"]
    # libFuzzer's own limit reads the peak resident size, which a child inherits from pytest.
    flags += ["-rss_limit_mb=0", "-malloc_limit_mb=2048"]
    fuzzer = tmp_path / "fuzz/fuzz-requests"
    result = attempt(fuzzer, *flags, corpus, cwd=tmp_path, ASAN_OPTIONS="hard_rss_limit_mb=2048")
    assert result.returncode == 0, result.stderr[-5000:]
    # The mutations must reach code that the good requests do not.
    seeded, reached = map(int, re.findall(r"(?:INITED|DONE) +cov: (\d+)", result.stderr))
    assert reached > seeded


def change_one_value(document, draw):
    """Anywhere in the tree, with the same chance for each level."""
    key = draw.choice(list(document) if isinstance(document, dict) else range(len(document)))
    if isinstance(document[key], dict | list) and document[key] and draw.random() < 0.85:
        change_one_value(document[key], draw)
    elif draw.random() < 0.2:
        del document[key]
    else:
        document[key] = draw.choice(ODD_VALUES)


def mutant(draw):
    inputs = family_inputs(1, 3, 3, 2)
    kind = draw.choice(["tensor", "json", "json", "bytes", "header"])
    if kind == "tensor":  # well-formed, so that it reaches the operators
        name = draw.choice(list(inputs))
        shape = [draw.choice([size, size, size, 0, 1, 5]) for size in inputs[name].shape]
        values = draw.choice([1, 1e30, torch.nan]) * torch.randn(shape[draw.random() < 0.1 :])
        inputs[name] = values.to(draw.choice([torch.float32] * 4 + [torch.half, torch.bool]))
    request = infer_request("families", inputs, binary=draw.random() < 0.5)
    body, headers = request.body, dict(request.headers)

    if kind == "json":
        length = int(headers.get(JSON_LENGTH, len(body)))
        document = json.loads(body[:length])
        change_one_value(document, draw)
        text = json.dumps(document).encode()
        body, headers = text + body[length:], {JSON_LENGTH: str(len(text))}
    elif kind == "bytes":
        start = draw.randrange(len(body))
        end = start + draw.choice([0, 1, 4, 4, len(body)])
        body = body[:start] + draw.randbytes(draw.choice([0, 1, 4, 4])) + body[end:]
    elif kind == "header":
        headers |= draw.choice(ODD_HEADERS)
    return Request(request.path, body, headers)


@needs_torchscript
def test_every_answer_is_a_result_or_an_explained_refusal(server, thorough):
    good = infer_request("families", family_inputs())
    expected, draw, statuses = server.ask(good), random.Random(0), set()
    for count in range(1, 1 + (50_000 if thorough else 1000)):
        request = mutant(draw)
        response = server.ask(request)
        statuses.add(response.status)
        if response.status == 200:
            assert response.outputs(), request
        else:
            assert 400 <= response.status < 500, (response, request)
            assert response.json()["error"], request
        if count % 100 == 0:
            assert server.ask(good) == expected
    assert statuses >= {200, 400, 413}
