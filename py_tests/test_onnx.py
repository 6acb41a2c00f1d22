"""ONNX export of each row of operator_table.py, and the ways to reach the exporter."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from encoding_ops import functional, nn
from operator_table import SAMPLES
from through_onnx import EXPORTS, Exported, Function, needs_exporter, quiet

pytestmark = quiet

# What a runtime has a kernel of its own for.
OWN_OPERATORS = {
    "syncbn_forward": "BatchNormalization",
    "syncbn_forward_": "BatchNormalization",
    "resample2d": "GridSample",
    "flow_warp": "GridSample",
    "roi_crop": "GridSample",
    "roi_align": "RoiAlign",
    "multiscale_roi_align": "RoiAlign",
    "roi_pool": "MaxRoiPool",
    "nms": "NonMaxSuppression",
    "nms_mask": "NonMaxSuppression",
}


def each(condition):
    return pytest.mark.parametrize("sample", list(filter(condition, SAMPLES)), ids=str)


def export(sample, tensors, **options):
    def call(*values):
        return sample.bind(sample.op)(**dict(zip(tensors, values, strict=True)))

    varying = [sample.varying.get(name, ()) for name in tensors]
    return Exported(call, *tensors.values(), varying=varying, **options)


@needs_exporter
@each(lambda sample: sample.exports_to_onnx)
def test_runs_at_other_sizes(sample):
    """A batch of one is the usual example, and the one that is most easily frozen."""
    exported = export(sample, sample.make("cpu", batch=1))
    if sample.name in OWN_OPERATORS:
        assert OWN_OPERATORS[sample.name] in exported.node_types
    for batch, side in [(3, 7), (2, 18), (1, 2)]:
        exported.check(*sample.make("cpu", batch=batch, side=side).values())


@needs_exporter
@pytest.mark.slow
@each(lambda sample: sample.exports_to_onnx)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float16, {}),
        (torch.float32, {"opset_version": 18, "optimize": False}),
        (torch.float32, {"opset_version": 21, "prepare": torch.export.export}),
    ],
    ids=["float16", "unoptimized", "program"],
)
def test_other_dtypes_and_options(sample, dtype, options):
    exported = export(sample, sample.make("cpu", dtype), **options)
    exported.check(*sample.make("cpu", dtype, batch=3, side=7).values())


@each(lambda sample: not (sample.exports_to_onnx and EXPORTS))
def test_refuses_by_name(sample):
    """An exporter that did not see the operator would write its result as a constant."""
    name = f"encoding::{sample.name.rstrip('_')} cannot" if EXPORTS else r"encoding(\.|::)\w+"
    with pytest.raises(RuntimeError, match=name):
        export(sample, sample.make("cpu"))


@needs_exporter
def test_refuses_an_output_that_only_backward_reads():
    def statistics(x, mean):
        return torch.ops.encoding._syncbn_eval(x, None, None, mean, mean, 1.0, "none", None, None)

    with pytest.raises(RuntimeError, match=r"encoding\._syncbn_eval"):
        Exported(statistics, torch.randn(2, 3), torch.rand(3), varying=[(), ()])


def decomposed(model, tensors, **options):
    return torch.export.export(model, tensors, **options).run_decompositions()


@needs_exporter
def test_exported_program():
    model = torch.nn.Sequential(
        nn.RFConv2d(3, 4, 3, padding=1), nn.SyncBatchNorm(4, activation="elu", inplace=True)
    )
    x = torch.randn(2, 3, 5, 6)
    Exported(model, x, prepare=torch.export.export).check(torch.randn(3, 3, 7, 4))
    # Decomposing wraps a call that works in place, which hides it from us.
    with pytest.raises(RuntimeError, match=r"encoding\._rectify_inplace"):
        Exported(model, x, varying=[()], prepare=decomposed)


@needs_exporter
def test_a_view_of_a_result_in_either_layout():
    def flattened(x, rois):
        last = x.contiguous(memory_format=torch.channels_last)
        first, second = (functional.roi_sample(image, rois, 2) for image in (x, last))
        return first.view(-1, 12), second.permute(0, 2, 3, 1).view(-1, 12)

    x, rois = torch.randn(2, 3, 6, 7), torch.tensor([[0.0, 1, 1, 4, 3], [1, 0, 2, 3, 4]])
    Exported(flattened, x, rois, varying=[(), ()]).check(x, rois)


def test_export_and_inductor_keep_the_operator_whole(monkeypatch):
    """Under CI, Inductor refuses to call an operator for which torch has a decomposition."""
    monkeypatch.setenv("CI", "true")
    model, x = Function(functional.channelnorm).eval(), torch.randn(2, 3, 4, 5)
    if EXPORTS:
        Exported(model, x, varying=[()], prepare=decomposed).check(x)
    assert "encoding.channelnorm.default" in decomposed(model, (x,)).graph_module.code
    _, (code,) = run_and_get_code(torch.compile(model), x)
    assert "torch.ops.encoding.channelnorm.default(" in code
