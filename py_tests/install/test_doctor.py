import json

import pytest
import torch

import encoding_ops
from installations import ABI, mock_driver

DOCTOR = ("-m", "encoding_ops", "doctor")


def findings_of(package, **environment):
    result = package.python(*DOCTOR, "--json", **environment)
    findings = json.loads(result.stdout)
    assert result.returncode == (0 if findings["ok"] else 1)
    return findings


def errors_in(findings):
    assert all(check["ok"] == (check["error"] is None) for check in findings["checks"])
    return {check["name"]: check["error"] for check in findings["checks"]}


def test_reports_the_build_and_the_machine(package):
    findings = findings_of(package, CUDA_VISIBLE_DEVICES="")
    assert findings["ok"]
    assert findings["built"] == encoding_ops.build_info() | {"library": str(package.library)}
    present = findings["present"]
    assert (present["torch"], present["cxx11_abi"], present["gpus"]) == (torch.__version__, ABI, [])
    assert present["compiler"]
    assert errors_in(findings) == {"import": None, "cpu": None}


@pytest.mark.cuda
def test_runs_an_operator_on_each_gpu(package):
    findings = findings_of(package)
    assert errors_in(findings)["cuda:0"] is None
    capability = "{}.{}".format(*torch.cuda.get_device_capability())
    gpu = {"name": torch.cuda.get_device_name(), "capability": capability}
    assert findings["present"]["gpus"][0] == gpu


def test_needs_no_compiler(package):
    findings = findings_of(package, PATH="", CXX=None, CUDACXX="nvcc", CUDA_VISIBLE_DEVICES="")
    assert findings["ok"]
    assert (findings["present"]["compiler"], findings["present"]["cuda"]) == (None, None)


def test_gives_the_remedy_when_the_library_cannot_load(package):
    package.claim_built_for(torch="2.99.1")
    result = package.python(*DOCTOR)
    assert (result.returncode, result.stderr) == (1, "")
    for text in ("2.99.1", torch.__version__, "FAILED", "pip install --force-reinstall"):
        assert text in result.stdout


def test_works_without_torch(package):
    package.hide_torch()
    findings = findings_of(package)
    assert findings["present"]["torch"] is None
    assert "pip install 'torch==" in errors_in(findings)["import"]


def test_works_without_a_build(package):
    package.build_info.unlink()
    result = package.python(*DOCTOR)
    assert result.returncode == 1
    assert "has no compiled library" in result.stdout


@pytest.mark.skipif(torch.version.cuda is None, reason="this torch has no CUDA")
def test_names_a_driver_that_is_too_old_for_torch(package, tmp_path):
    findings = findings_of(package, **mock_driver(tmp_path, 10020))
    assert findings["present"]["driver_cuda"] == "10.2"
    assert findings["present"]["gpus"] == [{"name": "Tesla V100", "capability": "7.0"}]
    assert "Update the driver" in errors_in(findings)["cuda:0"]
