"""Which files `run` takes for the project's own, and which torch they are written for."""

import sys
from pathlib import Path

import pytest
import torch

import repositories
from encoding_ops.compat import _vendored
from encoding_ops.compat._project import Project, root_above
from legacy import hook
from repositories import inside, packages, write
from support import attempt, failure_of, run_python

RUN = ("-m", "encoding_ops", "run")
FFI = "from torch.utils.ffi import create_extension"
TELLTALES = {
    "DAIN": ({"my_package/FilterInterpolation/setup.py": ""}, (1, 0)),
    "its PWC-Net": ({"PWCNet/correlation_package_pytorch1_0/correlation.py": ""}, (1, 0)),
    "PWC-Net": ({"PyTorch/external_packages/master/correlation-pytorch/build.py": FFI}, (0, 4)),
    "Detectron": ({"lib/model/nms/build.py": FFI, "lib/model/nms/LICENSE": ""}, (0, 4)),
    "a port": ({"lib/model/nms/build.py": FFI, "lib/model/csrc/ROIAlign.h": ""}, (1, 0)),
    "another build": ({"docs/build.py": "import sphinx"}, None),
    "a library": ({"env/site-packages/old/build.py": FFI, ".cache/build.py": FFI}, None),
}


@pytest.mark.parametrize(("files", "torch_version"), TELLTALES.values(), ids=TELLTALES)
def test_extensions_tell_the_age(tmp_path, files, torch_version):
    script = str(write(tmp_path, files) / "tools/train.py")
    assert Project.at(tmp_path).written_for(script) == torch_version
    assert Project.at(tmp_path, (1, 7)).written_for(script) == (1, 7)


def test_a_vendored_repository_does_not_date_the_project_around_it(tmp_path):
    write(tmp_path, inside("third_party/DAIN", TELLTALES["DAIN"][0] | {"LICENSE": ""}))
    project = Project.at(tmp_path)
    assert project.written_for(str(tmp_path / "third_party/DAIN/PWCNet/PWCNet.py")) == (1, 0)
    assert project.written_for(str(tmp_path / "train.py")) is None


def test_the_root_is_the_nearest_repository(tmp_path, monkeypatch):
    write(tmp_path, {".git/HEAD": "", "a/.git/HEAD": "", "a/b/LICENSE": "", "c/d/e.py": ""})
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    roots = [root_above(tmp_path / folder) for folder in ("a/tools", "a/b/tools", "c/d")]
    assert roots == [tmp_path / "a", tmp_path / "a/b", tmp_path / "c/d"]
    monkeypatch.chdir(tmp_path / "c")
    assert root_above(Path("d")) == tmp_path / "c"


def test_libraries_are_never_the_projects_own(tmp_path):
    write(tmp_path, {"project/a.py": "", "elsewhere/b.py": ""})
    (tmp_path / "project/lib").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "link").symlink_to(tmp_path / "project")
    project = Project.at(tmp_path / "link")
    own = ["project/a.py", "link/a.py", "project/lib/b.py"]
    others = ["elsewhere/b.py", "project2/a.py", "project/.venv/lib/site-packages/c.py"]
    assert [file for file in own + others if project.owns(str(tmp_path / file))] == own
    everything = Project(Path("/"), ())
    assert not any(
        everything.owns(module.__file__) for module in (torch, _vendored, sys.modules["os"])
    )


def test_only_the_project_is_restored_in_every_process_and_nothing_is_written(tmp_path):
    probe = """
        import numpy as np, torch

        def probe():
            corner = torch.nn.functional.affine_grid(torch.eye(2, 3)[None], [1, 1, 2, 2]).max()
            try:
                return corner.item(), np.int(1)
            except AttributeError:
                return corner.item(), None
    """
    main = """
        import os, sys
        sys.path.append(os.path.join(os.path.dirname(__file__), "..", "..", "library"))
        sys.path.append(os.path.join(os.path.dirname(__file__), "..", "lib"))
        import own, other

        def report(how):
            print(how, probe(), own.probe(), other.probe(), flush=True)

        if __name__ == "__main__":
            report("main")
            for how in sys.argv[1:]:
                child = torch.multiprocessing.get_context(how).Process(target=report, args=[how])
                child.start()
                child.join()
    """
    files = {"LICENSE": "", "lib/own.py": probe, "tools/train.py": probe + main}
    root = write(tmp_path / "project", files | TELLTALES["DAIN"][0])
    write(tmp_path, {"library/other.py": probe})
    before = set(root.rglob("*"))

    def lines(*arguments):
        command = sys.executable, *RUN, *arguments
        result = attempt(*command, cwd=root, PYTHONDONTWRITEBYTECODE=None)
        assert result.returncode == 0, result.stderr
        said = [line for line in result.stderr.splitlines() if line.startswith("encoding_ops")]
        return result.stdout.splitlines(), said

    old, today = "(1.0, 1) (1.0, 1) (0.5, None)", "(0.5, 1) (0.5, 1) (0.5, None)"
    methods = "fork", "forkserver", "spawn"
    printed, [said] = lines("tools/train.py", *methods)
    assert printed == [f"{how} {old}" for how in ("main", *methods)]
    assert "defaults of torch 1.0, since it holds 'my_package/FilterInterpolation/setup.py'" in said
    overridden = lines("--written-for-torch", "1.3.1", "-m", "tools.train", "spawn")
    assert overridden == ([f"main {today}", f"spawn {today}"], [])
    assert set(root.rglob("*")) == before


def test_a_clone_is_found_from_its_scripts_and_its_unbuilt_pycocotools_is_not(tmp_path):
    script = """
        import sys
        sys.path[:0] = ["lib", *sys.argv[1:]]
        import encoding.models, pycocotools
        print(pycocotools.COPY)
    """
    files = repositories.pytorch_encoding("2021") | {
        "LICENSE": "",
        "experiments/a/train.py": script,
    }
    files |= {"lib/pycocotools/__init__.py": "COPY = 'own'", "lib/pycocotools/_mask.pyx": ""}
    root = write(tmp_path / "project", files)
    write(tmp_path, {"site/pycocotools/__init__.py": "COPY = 'installed'"})
    assert run_python(*RUN, "experiments/a/train.py", tmp_path / "site", cwd=root) == "installed\n"


def test_the_working_folder_hides_no_module_from_torch(tmp_path):
    write(tmp_path, {"timeit.py": "raise SystemExit(3)", "tools/train.py": "print('done')"})
    assert run_python(*RUN, "tools/train.py", cwd=tmp_path) == "done\n"


def test_a_sibling_is_imported_by_its_bare_name_if_nothing_else_has_that(tmp_path):
    files = packages("net", "net/ops") | {
        "net/model.py": """
            import json, layers, ops.warp, ops.warp as warp
            from layers import *
            from ops.warp import NAME as WARP
            names = [module.__name__ for module in (json, layers, ops, ops.warp, warp)]
            names += [NAME, WARP]
            try:
                import optional
            except ImportError:
                names.append("absent")
        """,
        **dict.fromkeys(["net/layers.py", "net/json.py", "net/ops/warp.py"], "NAME = __name__"),
        "net/optional.py": "",
        "train.py": "import net.model; print(*net.model.names)",
    }
    printed = run_python(*RUN, "train.py", cwd=write(tmp_path, files)).split()
    layers, warp = "net.layers", "net.ops.warp"
    assert printed == ["json", layers, "net.ops", warp, warp, layers, warp, "absent"]


@pytest.mark.parametrize(
    ("text", "file", "generation"),
    [
        ("torch-encoding==0.4.5", "requirements.txt", "0.4"),
        ("- torch_encoding <= 0.4", "environment.yml", "0.4"),
        ("from encoding.functions import aggregate, scaledL2", "models/head.py", "0.4"),
        ("torch-encoding==1.0.4", "requirements.txt", None),
        ("def scaledL2(): ...", "models/head.py", None),
    ],
)
def test_a_project_with_no_copy_can_tell_generation_0_4(tmp_path, text, file, generation):
    write(tmp_path, {file: text})
    with hook() as old:
        sys.meta_path[0].project = Project.at(tmp_path)
        assert old("encoding").nn.Encoding(2, 2).softmax_dim == (1 if generation else 2)


def test_a_state_dict_refuses_the_other_softmax():
    models = []
    for generation in ("0.4", "2021"):
        with hook(generation=generation) as old:
            models.append(torch.nn.Sequential(old("encoding").nn.Encoding(2, 3)))
    for source, target in (models, models[::-1]):
        source.load_state_dict(source.state_dict())
        with pytest.raises(RuntimeError, match=r"0\.codewords was trained with softmax_dim="):
            target.load_state_dict(source.state_dict(), strict=False)
        assert not target[0].codewords.equal(source[0].codewords)


PARALLEL = """
    from torch.nn import DataParallel

    class DataParallelModel(DataParallel):
        def gather(self, outputs, output_device):
            return outputs

    class DataParallelCriterion(DataParallel):
        def forward(self, inputs, *targets):
            targets, _ = self.scatter(targets, {}, self.device_ids)
            return self.module(inputs, *targets[0])
"""


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(
    "loss",
    [lambda a, b, target: a + b - target, lambda outputs, target: sum(outputs) - target],
    ids=["for several GPUs", "changed for one"],
)
def test_the_parallel_criterion_works_on_one_device(tmp_path, device, loss):
    files = repositories.pytorch_encoding("2021") | {"encoding/parallel.py": PARALLEL}
    with hook(write(tmp_path, files)) as old:
        parallel = old("encoding.parallel")
    model = parallel.DataParallelModel(Function(lambda x: (x, 2 * x)), [0])
    criterion = parallel.DataParallelCriterion(Function(loss), [0])
    if device == "cpu":
        for wrapper in (model, criterion):
            wrapper.device_ids = [0]
            wrapper.scatter = lambda inputs, options, _: ([inputs], [options])
    x = torch.tensor([1.0, 2], device=device)
    assert criterion(model(x), x).tolist() == [2, 4]
    with pytest.raises(TypeError, match="positional argument"):
        criterion(model(x), x, x)


@pytest.mark.parametrize(
    ("option", "message"),
    [("--written-for-torch=old", "such as 1.0, got 'old'"), ("--project=no", "no folder 'no'")],
)
def test_a_bad_option_is_named(tmp_path, option, message):
    write(tmp_path, packages("a"))
    assert message in failure_of(sys.executable, *RUN, option, "a/__init__.py", cwd=tmp_path)
