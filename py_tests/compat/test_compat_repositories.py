"""Fake repositories, run unedited in a process of their own."""

import json
import socket
import sys

import pytest
import torch
import torch.nn.functional as F

import repositories
from encoding_ops.__main__ import main
from legacy import hook
from repositories import inside, packages, write
from support import attempt, failure_of, run_python

RUN = ("-m", "encoding_ops", "run")


def test_a_fork_of_pytorch_encoding_trains_and_its_pickle_loads(tmp_path):
    scripts = {
        "train.py": """
            import sys, torch, encoding
            from encoding.functions.own import ANSWER

            net, x = encoding.models.net(), torch.randn(2, 3, 4, 4)
            net(x).sum().backward()
            assert all(parameter.grad is not None for parameter in net.parameters())
            assert net[2].forward.__code__.co_filename.endswith("encoding/nn/encoding.py")
            torch.save((net.eval(), x, net(x)), "model.pt")
            print(encoding.__version__, net[1].unbiased, "encoding.lib" in sys.modules)
        """,
        "serve.py": """
            import torch, encoding_ops

            encoding_ops.compat.install()
            net, x, y = torch.load("model.pt", weights_only=False)
            print(torch.equal(net(x), y))
        """,
    }
    write(tmp_path, repositories.pytorch_encoding("0.4") | scripts)
    assert "No module named 'encoding.version'" in failure_of(
        sys.executable, "-c", "import encoding", cwd=tmp_path
    )
    assert run_python(*RUN, "train.py", cwd=tmp_path) == "0.4+encoding.ops True False\n"
    assert run_python("serve.py", cwd=tmp_path) == "True\n"


def test_the_other_projects_run_side_by_side(tmp_path):
    script = """
        import os, sys, torch

        sys.path.insert(0, os.path.join(os.path.dirname(__file__), "..", "lib"))
        sys.path.insert(0, os.getcwd())
        import alt_cuda_corr, networks, rfconv.models
        from modeling.model_builder import RoIAlignFunction, nms
        from third_party.flownet2.networks import FlowNetC

        ones, rois = torch.ones(1, 3, 6, 6), torch.tensor([[0.0, 1, 1, 4, 4]])
        assert FlowNetC.error(3 * ones, ones).allclose(torch.tensor(12**0.5))
        assert RoIAlignFunction(2, 2, 1, 2)(ones, rois).sum() == 12
        assert nms(rois.repeat(2, 1), 0.5).tolist() == [[0]]
        assert networks.FlowProjectionModule(False)(ones[:, :2])[..., 1:].eq(-1).all()
        assert networks.PWCNet.Correlation(4, 1, 4, 1, 1, 1)(ones, ones).shape == (1, 81, 6, 6)
        last = ones.movedim(1, -1)
        assert alt_cuda_corr.forward(last, last, torch.ones(1, 1, 6, 6, 2), 1)[0].eq(3).all()
        assert rfconv.models.PRETRAINED and rfconv.RFConv2d.__module__ == "rfconv.nn"
        print("done")
    """
    files = repositories.DAIN | repositories.DETECTRON | repositories.RAFT | repositories.RFCONV
    files |= inside("third_party/flownet2", repositories.FLOWNET2)
    write(tmp_path, files | {"tools/infer.py": script})
    assert run_python(*RUN, "tools/infer.py", cwd=tmp_path) == "done\n"


def test_the_hook_is_opt_in():
    code = """
import importlib.util, sys, encoding_ops
names = ["encoding", "rfconv", "spatial_correlation_sampler", "correlation_cuda", "my_package"]
found = lambda: [spec.origin for spec in map(importlib.util.find_spec, names) if spec]
print(found().count("encoding_ops.compat"), "encoding_ops.compat._table" in sys.modules)
encoding_ops.compat.install()
print(found().count("encoding_ops.compat"))
"""
    assert run_python("-c", code).split() == ["0", "False", "5"]


@pytest.mark.parametrize("program", [["tools/show.py"], ["-m", "tools.show"]], ids=" ".join)
def test_run_starts_a_program_as_python_does(tmp_path, program):
    show = """
        import json, multiprocessing, sys

        is_main = all(vars(sys.modules[name]) is globals() for name in ("__main__", "__mp_main__"))
        print(json.dumps([__name__, __file__, __package__, is_main, sys.argv, sys.path]))
        sys.exit(7)
    """
    write(tmp_path, packages("tools") | {"tools/show.py": show})
    arguments = [*program, "--", "-m", "x y", "--help", "--encoding-generation", "--e=1", "--"]
    plain = attempt(sys.executable, *arguments, cwd=tmp_path)
    hooked = attempt(sys.executable, *RUN, *arguments, cwd=tmp_path)
    assert (hooked.returncode, json.loads(hooked.stdout)) == (7, json.loads(plain.stdout))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "expected a script, or -m and a module"), (["absent.py"], "no file 'absent.py'")],
)
def test_run_says_what_it_lacks(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(sys, "argv", ["encoding_ops", "run", *arguments])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert message in capsys.readouterr().err


def test_run_reports_a_library_that_does_not_load(package):
    package.claim_built_for(torch="2.99.1")
    write(package.site, {"train.py": "print('started')"})
    result = package.python(*RUN, "train.py")
    assert (result.returncode, result.stdout) == (1, "")
    assert "built for torch 2.99.1" in result.stderr


def test_children_inherit_the_hook_and_the_generation(tmp_path):
    script = """
        import torch, encoding
        from torch.utils.data import DataLoader

        class Batch:
            def __init__(self, _):
                self.unbiased = encoding.nn.BatchNorm2d(1).unbiased

        def load(how):
            [batch] = DataLoader([0], num_workers=1, collate_fn=Batch, multiprocessing_context=how)
            print(how, batch.unbiased, flush=True)

        def work(rank):
            print("child", Batch(rank).unbiased, flush=True)
            load("spawn")

        if __name__ == "__main__":
            load("fork")
            load("forkserver")
            torch.multiprocessing.spawn(work)
    """
    write(tmp_path, repositories.pytorch_encoding("2021") | {"train.py": script})
    output = run_python(*RUN, "--encoding-generation", "0.5", "train.py", cwd=tmp_path)
    assert output.splitlines() == ["fork True", "forkserver True", "child True", "spawn True"]


def test_children_inherit_a_hook_that_only_the_parent_installs(package, tmp_path):
    script = f"""
        import multiprocessing, sys

        if __name__ == "__main__":
            sys.path.insert(0, {str(package.site)!r})
            import encoding_ops

            encoding_ops.compat.install()

        import correlation_cuda, encoding_ops

        print(encoding_ops.__file__, flush=True)
        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process()
            child.start()
            child.join()
    """
    write(tmp_path, {"train.py": script})
    assert run_python("train.py", cwd=tmp_path).split() == [f"{package.folder}/__init__.py"] * 2


def test_torchrun(tmp_path):
    script = """
        import torch, torch.distributed as dist
        from encoding.functions import dist_syncbatchnorm
        from encoding.nn import BatchNorm, BatchNorm1d, DistSyncBatchNorm, SyncBatchNorm

        dist.init_process_group("gloo")
        rank = dist.get_rank()
        own_group = [dist.new_group([member]) for member in range(2)][rank]
        x = torch.tensor([[0.0, 2], [4.0, 6, 8]][rank]).view(-1, 1)
        replica = SyncBatchNorm(1)._replicate_for_data_parallel()
        replica.weight = replica.bias = None
        grouped = DistSyncBatchNorm(1, process_group=own_group)
        layers = [SyncBatchNorm(1), BatchNorm1d(1), DistSyncBatchNorm(1)]
        layers += [SyncBatchNorm(1, sync=False), BatchNorm(1), grouped, replica]
        for layer in layers:
            layer.momentum = 1
            layer(x)
        means = [layer.running_mean for layer in layers]
        for group in (None, own_group):
            means.append(torch.zeros(1))
            dist_syncbatchnorm(x, None, None, means[-1], torch.ones(1), 1e-5, 1, True, group)
        assert grouped.process_group is own_group
        torch.save(torch.cat(means), f"means{rank}.pt")
        dist.barrier()
        dist.destroy_process_group()
    """
    write(tmp_path, {"train.py": script})
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    run_python(*torchrun, *RUN, "train.py", cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
    for rank, own in enumerate([1.0, 6.0]):
        expected = torch.tensor([4, 4, 4, own, own, own, own, 4, own])
        torch.testing.assert_close(torch.load(tmp_path / f"means{rank}.pt"), expected)


class CountingConv2d(torch.nn.Conv2d):
    """A rectified convolution from stock operators, which counts the taps inside the input."""

    def __init__(self, *arguments, average_mode, **options):
        super().__init__(*arguments, **options)

    def forward(self, x):
        window = x.new_ones(1, 1, *self.kernel_size)
        taps = F.conv2d(torch.ones_like(x[:1, :1]), window, None, self.stride, self.padding)
        return super().forward(x) * window.sum() / taps


def test_resnest_with_rectified_convolutions(device):
    resnet = pytest.importorskip("resnest.torch.resnet")
    x = torch.randn(2, 3, 64, 64, dtype=torch.float64, device=device)

    def train_one_step():
        torch.manual_seed(0)
        options = {"radix": 2, "deep_stem": True, "stem_width": 32, "rectified_conv": True}
        model = resnet.ResNet(resnet.Bottleneck, [1, 1, 1, 1], num_classes=4, **options)
        logits = model.to(x).eval()(x)
        logits.square().sum().backward()
        return logits, [parameter.grad for parameter in model.parameters()]

    with hook() as old:
        ours = train_one_step()
        old("rfconv").RFConv2d = CountingConv2d
        torch.testing.assert_close(ours, train_one_step())
