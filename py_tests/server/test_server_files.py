"""Files that are damaged, or are no model that a request could call."""

import zipfile

import pytest
import torch
from torch import Tensor

from served_models import damaged, needs_server, refusal_to_load, scripted
from support import needs_torchscript

pytestmark = needs_server


@needs_torchscript
def test_damaged_weights_are_refused(tmp_path):
    path = damaged(scripted(tmp_path, m=torch.nn.Linear(64, 64))["m"], "/data/0", tmp_path)
    assert "it is damaged: m/data/0: CRC error" in refusal_to_load(path)


@needs_torchscript
def test_file_that_is_cut_short_is_refused(scripts, tmp_path):
    (tmp_path / "m.pt").write_bytes(scripts["families"].read_bytes()[:-100])
    assert "it is damaged" in refusal_to_load(tmp_path / "m.pt")


def save_exported(model, path):
    torch.export.save(torch.export.export(model, (torch.ones(2),)), path)


def save_old_format(model, path):
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False)


def save_other_archive(_, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "not a model")


OTHER_FILES = {
    "it is a state_dict": lambda model, path: torch.save(model.state_dict(), path),
    "an old state_dict": save_old_format,
    "it is a program from torch.export.save": save_exported,
    "neither TorchScript nor an AOTInductor model": save_other_archive,
}


@pytest.mark.parametrize("message", OTHER_FILES)
def test_other_kind_of_file_is_named(message, tmp_path):
    OTHER_FILES[message](torch.nn.Linear(2, 2), tmp_path / "m.pt2")
    assert message in refusal_to_load(tmp_path / "m.pt2")


class Repeat(torch.nn.Module):
    def forward(self, pair: tuple[Tensor, int]):
        return pair[0].repeat(pair[1])


@needs_torchscript
def test_model_that_no_request_could_call_is_refused(tmp_path):
    path = scripted(tmp_path, m=Repeat())["m"]
    assert "argument 'pair' is Tuple[Tensor, int], but must be" in refusal_to_load(path)
