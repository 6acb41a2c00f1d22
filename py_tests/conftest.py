import os
import tempfile
from contextlib import nullcontext

import hypothesis
import pytest
import torch

import encoding_ops
from installations import PackageCopy
from ranks import Ranks
from support import deterministic_algorithms

# Inductor's cache would outlive a rebuild of the library.
_inductor_cache = tempfile.TemporaryDirectory(prefix="encoding-ops-inductor-")
os.environ["TORCHINDUCTOR_CACHE_DIR"] = _inductor_cache.name
_hypothesis_cache = tempfile.TemporaryDirectory(prefix="encoding-ops-hypothesis-")
hypothesis.configuration.set_hypothesis_home_dir(_hypothesis_cache.name)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also install into fresh environments")
    parser.addoption("--examples", type=int, default=10, help="how many each property test draws")
    parser.addoption("--thorough", action="store_true", help="draw 300, and shrink what fails")


def pytest_configure(config):
    config.addinivalue_line("markers", "portable: runs again on the paths for the oldest hardware")
    thorough = config.getoption("thorough")
    hypothesis.settings.register_profile(
        "seeded",
        max_examples=300 if thorough else config.getoption("examples"),
        phases=["explicit", "generate", *["shrink"] * thorough],
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        # The first depends on the machine's load, and no fixture holds state between examples.
        suppress_health_check=["too_slow", "function_scoped_fixture"],
    )
    hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("each_order") and "device" in metafunc.fixturenames:
        on_gpu = [
            pytest.param(name, marks=pytest.mark.cuda) for name in ("cuda", "cuda-repeatable")
        ]
        devices = pytest.mark.parametrize("device", ["cpu-repeatable", *on_gpu], indirect=True)
        metafunc.definition.add_marker(devices)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow test: pass --slow")
    if item.get_closest_marker("cuda"):
        if not torch.cuda.is_available():
            pytest.skip("CUDA test: there is no GPU")
        if encoding_ops.build_info()["cuda"] is None:
            pytest.skip("CUDA test: the library was built without CUDA")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    name, _, repeatable = request.param.partition("-")
    # Deterministic algorithms also fill new tensors with NaN.
    with deterministic_algorithms() if repeatable else nullcontext():
        yield name


@pytest.fixture
def unwritten_memory_is_nan():
    with deterministic_algorithms():  # this also fills new tensors
        yield


@pytest.fixture(scope="module")
def ranks():
    pool = Ranks()
    yield pool
    pool.close()


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1e9:
        torch.cuda.empty_cache()  # for other test processes on this GPU


@pytest.fixture
def package(tmp_path):
    return PackageCopy(tmp_path / "site-packages")
