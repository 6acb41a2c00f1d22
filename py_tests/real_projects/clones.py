"""The user's own clones of the old projects, which `scripts/test --repositories DIR` names."""

import functools
import os
import shutil
import sys
from pathlib import Path

import pytest

from repositories import write
from support import attempt, run

COMMITS = {
    "baowenbo/DAIN": "7c727ac",
    "NVIDIA/flownet2-pytorch": "bce69c8",
    "roytseng-tw/Detectron.pytorch": "1b1c4ba",
    "zhanghang1989/PyTorch-Encoding": "ac74841",
    "juntang-zhuang/ShelfNet": "60824fe",
    "ClementPinard/Pytorch-Correlation-extension": "f00f0cd",
    "jwyang/faster-rcnn.pytorch": "f9d984d",
    "jwyang/faster-rcnn.pytorch, branch pytorch-1.0": "6f0c63b",
    "NVlabs/PWC-Net": "07df6eb",
    "phoenix104104/fast_blind_video_consistency": "bce0c7e",
}


@functools.cache
def _clones_by_commit(folder):
    heads = {
        git.parent: attempt("git", "rev-parse", "HEAD", cwd=git.parent).stdout
        for git in Path(folder).glob("*/.git")
    }
    return {head[:7]: clone for clone, head in heads.items()}


class Checkout:
    """A copy of a clone's tracked files, so that the clone gets no data and no results."""

    def __init__(self, name, root, needs=()):
        folder = os.environ.get("ENCODING_OPS_REPOSITORIES")
        if not folder:
            pytest.skip("real project: pass --repositories DIR to scripts/test")
        clone = _clones_by_commit(folder).get(COMMITS[name])
        if clone is None:
            pytest.skip(f"{name}: no clone in {folder} is at {COMMITS[name]}")
        for package in needs:
            pytest.importorskip(package, reason=f"{name} needs {package}")
        self.root = root
        for file in run("git", "ls-files", "-z", cwd=clone).split("\0"):
            if (clone / file).is_file():
                (root / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(clone / file, root / file)
        (root / ".git").write_text(f"gitdir: {clone.resolve() / '.git'}")  # FlowNet2 logs its HEAD
        self.home = root.parent / "home"
        self.home.mkdir()

    def run(self, command, folder="."):
        """Runs a command line under `run`, on one GPU at most. Returns all that it printed."""
        arguments = sys.executable, "-m", "encoding_ops", "run", *command.split()
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        environment = {"HOME": self.home, "CUDA_VISIBLE_DEVICES": gpu, "MPLBACKEND": "agg"}
        result = attempt(*arguments, cwd=self.root / folder, **environment)
        output = result.stdout + result.stderr
        # An error in a thread leaves the status at 0.
        assert result.returncode == 0, output[-5000:]
        assert "Traceback" not in output, output[-5000:]
        return output

    def run_code(self, code, folder="."):
        write(self.root / folder, {"our_script.py": code})
        return self.run("our_script.py", folder)

    def only(self, pattern):
        [path] = self.root.glob(pattern)
        return path
