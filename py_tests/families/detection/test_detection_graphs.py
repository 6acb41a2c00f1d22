"""The detection family's layers when scripted, traced, compiled and exported."""

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from box_cases import scattered
from encoding_ops import functional, nn
from support import needs_torchscript, run_python, saved_and_loaded

DYNAMIC = torch.export.Dim.DYNAMIC
IMAGE = dict.fromkeys([0, 2, 3], DYNAMIC)


class Heads(torch.nn.Module):
    """Every layer, on the boxes of two images."""

    def __init__(self):
        super().__init__()
        self.align = nn.RoIAlign((2, 3), 1, -1, aligned=True)
        self.pool = nn.RoIPool(3, 0.5)
        self.crop = nn.RoICrop()
        self.pyramid = nn.MultiScaleRoIAlign(["fine", "coarse"], 3, 2, canonical_scale=48)

    def forward(self, fine: Tensor, coarse: Tensor, first: Tensor, second: Tensor):
        boxes = [first, second]
        grid = torch.cat([first, first]).view(-1, 1, 2, 2) / 12
        return (
            self.align(fine, boxes),
            self.pool(coarse, boxes),
            self.crop(fine[:2], grid),
            self.pyramid({"fine": fine, "coarse": coarse}, boxes, [(16, 16), (15, 9)]),
        )


class Detector(torch.nn.Module):
    """Pools what NMS keeps, so the number of rois depends on values."""

    def forward(self, fine: Tensor, coarse: Tensor, boxes: Tensor, scores: Tensor):
        kept = [boxes[functional.nms(boxes, scores, 0.2)]]
        return (
            functional.multiscale_roi_align([fine, coarse], kept, 3, [1.0, 0.5], 2, False, 48.0),
            functional.roi_align(fine, kept, 3),
            functional.roi_sample(fine, kept, 3),
            functional.roi_pool(fine, kept, 3),
        )


def arguments_of(model, batch=2, frame=(16, 18), count=6, device="cpu"):
    maps = [torch.randn(batch, 3, frame[0] // step, frame[1] // step) for step in (1, 2)]
    last = torch.rand(count) if isinstance(model, Detector) else scattered(count + 1, 2, 12, 12)
    return tuple(tensor.to(device) for tensor in (*maps, scattered(count, 2, 12, 12), last))


def step(function, arguments):
    maps = [tensor.detach().requires_grad_() for tensor in arguments[:2]]
    outputs = function(*maps, *arguments[2:])
    return outputs, torch.autograd.grad(sum(output.sin().sum() for output in outputs), maps)


def assert_like_eager(function, model, **sizes):
    arguments = arguments_of(model, **sizes)
    assert_close(step(function, arguments), step(model, arguments))


def assert_like_eager_at_other_sizes(function, model, device="cpu"):
    for count in (13, 0):
        assert_like_eager(function, model, batch=3, frame=(14, 22), count=count, device=device)


def exported(model, **options):
    shapes = (IMAGE, IMAGE, {0: DYNAMIC}, {0: DYNAMIC})
    return torch.export.export(
        model, arguments_of(model, batch=5), dynamic_shapes=shapes, **options
    )


@pytest.fixture(params=[Heads, Detector])
def model(request):
    # Older compilers accept a size that depends on values only on request.
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        yield request.param()


@needs_torchscript
def test_script(model, device):
    scripted = saved_and_loaded(torch.jit.script(model))
    with torch.jit.fuser("none"):  # it would spend seconds on compiling torch's own operators
        assert_like_eager(scripted, model, device=device)
        assert_like_eager_at_other_sizes(scripted, model, device)


@needs_torchscript
def test_scripted_layer_takes_either_form_of_boxes():
    input, boxes = torch.randn(1, 3, 12, 12), scattered(4, 2, 12, 12)
    for layer in (nn.RoIAlign([2, 3], 0.5, 2), nn.RoIPool(2, 0.5)):
        scripted, expected = torch.jit.script(layer), layer(input, [boxes])
        assert_close(scripted(input, [boxes]), expected)
        assert_close(scripted(input, torch.cat([torch.zeros(4, 1), boxes], 1)), expected)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # about the checks of shapes
def test_trace_does_not_freeze_sizes(model):
    traced = saved_and_loaded(torch.jit.trace(model, arguments_of(model)))
    assert_like_eager_at_other_sizes(traced, model)


@pytest.mark.parametrize("strict", [False, True], ids=["nonstrict", "strict"])
def test_export_does_not_freeze_sizes(model, strict):
    assert_like_eager_at_other_sizes(exported(model, strict=strict).module(), model)


def test_compiles_as_one_graph_for_all_sizes(model):
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for _ in range(2):  # the pyramid's pooler learns its scale in the first call
        assert_like_eager(compiled, model, batch=11)  # the compiler ties equal sizes together
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(compiled, model, batch=3, frame=(14, 22), count=13)


@needs_torchscript
def test_frozen_models_run_in_a_fresh_process(tmp_path):
    cases = {}
    for model in (Heads().eval(), Detector().eval()):
        name, arguments = type(model).__name__, arguments_of(model)
        torch.jit.freeze(torch.jit.script(model)).save(tmp_path / f"{name}.pt")
        cases[name] = arguments, model(*arguments)
    torch.save(cases, tmp_path / "cases.pt")
    code = """
import encoding_ops, torch
for name, (arguments, expected) in torch.load("cases.pt").items():
    torch.testing.assert_close(torch.jit.load(name + ".pt")(*arguments), expected)
    print(name)
"""
    assert run_python("-c", code, cwd=tmp_path).split() == list(cases)


def test_aotinductor_package(tmp_path):
    model = Detector()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        program = exported(model)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    arguments = arguments_of(model, batch=3, frame=(14, 22), count=13)
    assert_close(torch._inductor.aoti_load_package(path)(*arguments), model(*arguments))
