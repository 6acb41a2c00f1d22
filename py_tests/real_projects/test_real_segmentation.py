"""The entry points of the real PyTorch-Encoding, and of a fork."""

import re

import pytest
from PIL import Image

import made_up_data
from clones import Checkout
from repositories import write

EXPERIMENTS = "experiments/segmentation"
SMALL = "--dataset pascal_voc --aux --se-loss --base-size 80 --crop-size 64 --workers 1"
# They download a backbone unless a file with its checksum is there, so this supplies both.
WITH_RANDOM_BACKBONE = """
    import hashlib, pathlib, runpy, sys, torch
    from encoding.models import model_store
    from {module} import {name} as make

    path = pathlib.Path("~/.encoding/models/random").expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(make(norm_layer=torch.nn.BatchNorm2d).state_dict(), path)
    checksum = model_store._model_sha1["{name}"] = hashlib.sha1(path.read_bytes()).hexdigest()
    path.replace(path.with_name(f"{name}-{{checksum[:8]}}.pth"))
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def checkout(name, tmp_path, module="", backbone=""):
    project = Checkout(name, tmp_path / "project", ["portalocker", "requests", "scipy", "tqdm"])
    made_up_data.voc(project.home / ".encoding/data/VOCdevkit/VOC2012")
    launcher = WITH_RANDOM_BACKBONE.format(module=module, name=backbone)
    write(project.root / EXPERIMENTS, {"launch.py": launcher})
    return project


def scores_in(output):
    return [float(score) for score in re.findall(r"pixAcc: ([\w.]+), mIoU: ([\w.]+)", output)[-1]]


@pytest.mark.cuda
def test_pytorch_encoding_trains_resumes_and_predicts(tmp_path):
    name = "zhanghang1989/PyTorch-Encoding"
    project = checkout(name, tmp_path, "encoding.models.backbone", "resnet50s")
    model = f"{SMALL} --model encnet --backbone resnet50s"
    output = project.run(f"launch.py train {model} --batch-size 2 --epochs 1", EXPERIMENTS)
    assert all(0 <= score <= 1 for score in scores_in(output))
    saved = f"--resume {project.only(f'{EXPERIMENTS}/runs/**/checkpoint.pth.tar')}"
    resumed = project.run(f"launch.py train {model} {saved} --batch-size 2 --epochs 2", EXPERIMENTS)
    assert "Starting Epoch: 1" in resumed
    project.run(f"launch.py test {model} {saved} --test-batch-size 1", EXPERIMENTS)
    assert Image.open(project.only(f"{EXPERIMENTS}/outdir/1.png")).size == (128, 96)


@pytest.mark.cuda
def test_pytorch_encoding_passes_its_unit_tests(tmp_path):
    project = checkout("zhanghang1989/PyTorch-Encoding", tmp_path)
    # The other two files download data sets and models.
    files = [f"tests/unit_test/test_{topic}.py" for topic in ("function", "module", "utils")]
    assert re.search(r"\d+ passed", project.run(f"-m pytest -q {' '.join(files)}"))


@pytest.mark.cuda
def test_shelfnet_trains(tmp_path):
    project = checkout("juntang-zhuang/ShelfNet", tmp_path, "encoding.dilated", "resnet50")
    command = f"launch.py train {SMALL} --backbone resnet50 --batch-size 2 --epochs 1"
    assert all(0 <= score <= 1 for score in scores_in(project.run(command, EXPERIMENTS)))
