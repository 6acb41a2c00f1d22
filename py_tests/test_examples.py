"""The examples."""

import re
import sys

import pytest
import skimage.io

import encoding_ops
from doc_samples import run_in_checkout, runs_sample
from support import ROOT, attempt, needs_torchscript, run, run_python


@pytest.fixture(scope="module")
def classify_textures(tmp_path_factory):
    """The C++ example, built as an outside project against the installed package."""
    build = tmp_path_factory.mktemp("build")
    run(
        "cmake",
        f"-S{ROOT / 'examples'}",
        f"-B{build}",
        f"-DCMAKE_PREFIX_PATH={encoding_ops.cmake_prefix_path()}",
        f"-DPython_EXECUTABLE={sys.executable}",
        "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--as-needed",
    )
    run("cmake", "--build", build)
    return build / "classify_textures"


@pytest.mark.parametrize("form", [pytest.param("script", marks=needs_torchscript), "package"])
def test_model_trained_in_python_runs_in_cpp(classify_textures, device, tmp_path, form):
    script = ROOT / "examples" / "train_textures.py"
    log = run_python(
        script, "--output", tmp_path, "--steps", 150, "--device", device, "--format", form
    )
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", log)[1]) > 90
    (model,) = tmp_path.glob("model.*")
    verdict = run(classify_textures, model, tmp_path / "held_out.pt")
    assert f"C++ on {device if form == 'script' else 'cpu'}" in verdict
    assert "at 56 pixels after training at 32" in verdict
    assert "C++ and Python agree" in verdict


def test_cpp_example_names_a_missing_file(classify_textures, tmp_path):
    result = attempt(classify_textures, tmp_path / "model.pt", tmp_path / "missing.pt")
    assert result.returncode == 1
    assert "missing.pt" in result.stderr


def test_stereo_example_finds_most_disparities(device, tmp_path):
    picture = tmp_path / "new" / "disparity.png"
    script = ROOT / "examples" / "stereo_disparity.py"
    log = run_python(script, "--output", picture, "--device", device)
    assert float(re.search(r"median error: ([\d.]+) px", log)[1]) < 0.25
    assert float(re.search(r"within 2 px: ([\d.]+)%", log)[1]) > 85
    assert skimage.io.imread(picture).shape == (1000, 1482, 3)


@runs_sample("interpolation.md", "examples/middle_view.py")
def test_middle_view_example_gains_from_depth(code, tmp_path):
    log = run_in_checkout(code, tmp_path)
    with_depth, without_depth = map(float, re.findall(r"depth: ([\d.]+)", log))
    assert with_depth < 5 < 7 < without_depth
    assert skimage.io.imread(tmp_path / "middle_view.png").shape == (500, 1482, 3)
