"""Adds to released/ what is not there yet. It never removes or rewrites anything."""

import io
import tempfile
import zipfile
from pathlib import Path

import torch

import encoding_ops
from every_operator import EveryOperator, outputs_and_gradients, random_inputs
from interfaces import INTERFACES, RELEASED, pinned


def append_new_lines():
    for file, current in INTERFACES.items():
        with (RELEASED / file).open("a") as listing:
            for line in sorted(current() - pinned(file)):
                print(line, file=listing)
                print(f"{file}: {line}")


def save_archive(save, value, path):
    """Compressed, and without TorchScript's debug records, which hold this machine's paths."""
    buffer = io.BytesIO()
    save(value, buffer)
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "x") as archive:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                archive.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)


def exported(model, *inputs):
    program = torch.export.export(model, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds paths too
    return program


def pickled_layers(model):
    converted = encoding_ops.convert_sync_batchnorm(torch.nn.BatchNorm1d(1))
    return {"of_model": dict(model.named_children()), "converted": converted}


def save_models(folder):
    torch.manual_seed(0)
    model, inputs = EveryOperator(), random_inputs(width=4, boxes=6)
    layers = {name: layer.state_dict() for name, layer in model.named_children()}
    save_archive(torch.save, layers, folder / "state_dicts.pt")
    save_archive(torch.save, pickled_layers(model), folder / "pickles.pt")
    save_archive(torch.jit.save, torch.jit.script(model), folder / "scripted.pt")
    save_archive(torch.export.save, exported(model, *inputs.values()), folder / "exported.pt2")
    control = exported(torch.nn.Linear(1, 1), torch.ones(1))
    save_archive(torch.export.save, control, folder / "torch_only.pt2")
    case = {"torch": str(torch.__version__), "inputs": inputs}
    save_archive(torch.save, case | outputs_and_gradients(model, inputs), folder / "case.pt")


def main():
    append_new_lines()
    folder = RELEASED / encoding_ops.__version__
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=RELEASED) as scratch:  # a failure leaves nothing
            draft = Path(scratch, folder.name)
            draft.mkdir()
            save_models(draft)
            draft.rename(folder)
        print(f"saved the models of {folder.name}")


if __name__ == "__main__":
    main()
