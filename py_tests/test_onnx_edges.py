"""Options and values for which ONNX's own operators differ from ours, or are undefined.

An export takes a second, so each test makes several calls in one model.
"""

import pytest
import torch
from torch import inf, nan

from box_cases import clustered, whole_boxes
from encoding_ops import functional, nn
from encoding_ops.nn._normalization import ACTIVATIONS
from support import whole
from through_onnx import Exported, needs_exporter, quiet

pytestmark = [needs_exporter, quiet]
ops = torch.ops.encoding

WILD = [nan, inf, -inf, 1e30, -1e30, 2.0**31]
ODD_ROIS = torch.tensor(
    [
        [0, 2, 3, 14, 11],
        [1.5, -6, -4, 40, 30],  # overhanging
        [1, 50, 50, 60, 60],  # outside
        [1, 14, 3, 2, 11],  # inverted on one axis
        [0, 14, 11, 2, 3],  # on both
        [0, 5, 5, 5, 5],
        [1, 1, 3, 15, 9],  # halves, when scaled
        [0, -3, -1, 113, 19],
        *([image, 2, 3, 14, 11] for image in (-1, -0.5, 2, *WILD)),
        *([0, 2, 3, value, 11] for value in WILD),
    ]
)


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def spoilt(tensor, values):
    """With each of the values at two random places."""
    places = torch.randperm(tensor.numel())[: 2 * len(values)]
    return tensor.flatten().index_put([places], torch.tensor(2 * values)).view_as(tensor)


def aligns(x, rois):
    settings = [(2, True), (-1, True), (-1, False)]
    return [ops.roi_align(x, rois, 0.5, 2, 4, *setting) for setting in settings]


def levels(x, rois):
    maps = [x, x[..., ::2, ::2] + 1, x[..., ::4, ::4] + 2]
    return ops.multiscale_roi_align(maps, rois, [0.5, 0.25, 0.125], 2, 4, -1, True, 16.0, 2)


def lattice(x, rois):
    return ops.roi_sample(x, rois, 0.5, 3, 5)


def maxima(x, rois):
    return ops.roi_pool(x, rois, 0.5, 3, 7)


@pytest.mark.parametrize("pooler", [aligns, levels, lattice, maxima])
def test_void_inverted_and_no_rois(pooler):
    x = torch.randn(2, 4, 10, 60)
    exported = Exported(pooler, x, ODD_ROIS[:7], varying=[(), (0,)])
    on_boundaries = torch.tensor([[0.0, 0, 0, side, side] for side in (8, 16, 32)])
    for rois in (ODD_ROIS, ODD_ROIS[:1], ODD_ROIS[:0], ODD_ROIS[8:], on_boundaries):
        exported.check(x, rois)


def test_scales_that_skip_or_repeat():
    def pooled(x, rois):
        return [
            ops.multiscale_roi_align([x, x + 1, x + 2], rois, scales, 1, 1, 1, False, 16.0, 2)
            for scales in ([0.5, 0.125, 0.0625], [0.5, 0.5, 0.25])
        ]

    x = torch.randn(1, 2, 8, 8)
    rois = torch.tensor([[0.0, 0, 0, side, side] for side in (4, 10, 20, 40, 80, 160)])
    Exported(pooled, x, rois, varying=[(), (0,)]).check(x, rois)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_roi_pool_with_ties_and_values_that_never_win(dtype):
    x = spoilt(whole((2, 4, 10, 60)).float(), [nan, inf, -inf] * 200).to(dtype)
    x[0, 0], x[1, 1] = nan, -inf
    Exported(maxima, x, ODD_ROIS, varying=[(), ()]).check(x, ODD_ROIS, rtol=0, atol=0)


def test_roi_pool_sorts_only_for_its_argmax():
    exported = Exported(nn.RoIPool(2, 0.5), torch.randn(2, 4, 10, 12), ODD_ROIS, varying=[(), ()])
    assert "TopK" not in exported.node_types


def odd_boxes(*shape):
    boxes = whole_boxes(*shape)
    boxes[..., ::7, :] = boxes[..., ::7, [2, 3, 0, 1]]
    boxes[..., 1::9, :] = boxes[..., 1::9, [2, 1, 0, 3]]
    boxes[..., 2::11, 2] = boxes[..., 2::11, 0]
    scores = spoilt(whole(shape).float(), [nan, inf, -inf, -0.0, 3e38] * 2)
    labels = torch.tensor([-(2**62), -1, 2**62, 2**62 + 1])[torch.randint(4, shape)]
    return spoilt(boxes - 6, WILD), scores, labels


def test_nms():
    def kept(boxes, scores, labels):
        return ops.nms(boxes, scores, 0.0), ops.nms(boxes, scores, 0.3, labels, 1.0)

    exported = Exported(kept, *odd_boxes(30))
    for count in (200, 1, 0):
        exported.check(*(tensor[:count] for tensor in odd_boxes(200)))
    exported.check(1e4 + clustered(2000).round(), torch.rand(2000), torch.randint(80, [2000]))


def test_nms_of_exactly_one_box():
    tensors = whole_boxes(1).float(), torch.rand(1)
    Exported(lambda *box: ops.nms(*box, 0.5), *tensors, varying=[(), ()]).check(*tensors)


def test_nms_mask():
    def masks(boxes, scores, labels):
        return (
            ops.nms_mask(boxes, scores, 0.3, labels.int(), 0.0, True, -1.0),
            ops.nms_mask(boxes, scores, 1.5),
        )

    exported = Exported(masks, *odd_boxes(2, 30), varying=[(0, 1)] * 3)
    for batch, count in [(3, 200), (1, 1), (2, 0)]:
        exported.check(*(tensor[:batch, :count] for tensor in odd_boxes(3, 200)))


@pytest.mark.slow
def test_the_kept_boxes_can_be_pooled():
    def detect(x, boxes, scores, labels):
        kept = boxes[functional.batched_nms(boxes, scores, labels / 2, 0.3)]
        rois = torch.nn.functional.pad(kept, [1, 0])
        return [pooler(x, rois) for pooler in (lattice, maxima)], functional.roi_align(x, [kept], 2)

    def problem(count):
        return torch.randn(2, 4, 9, 8), whole_boxes(count), torch.rand(count), whole([count])

    exported = Exported(detect, *problem(30))
    exported.check(*problem(70))
    exported.check(*problem(0))


def wild_flow(batch, height, width):
    """In halves of a pixel, so that many positions lie on the frame's edge or are ties."""
    return spoilt(whole((batch, 2, height, width)) / 2, WILD)


def warps(x, flow):
    return ops.flow_warp(x, flow), ops.resample2d(x, flow)


def other_resamplings(x, flow):
    return ops.resample2d(x, flow, 2), ops.resample2d(x, flow, 1, False)


def lookups(x, flow):
    return ops.local_correlation(x, x[..., ::2, :], 3 * flow, 0)


def filters(x, flow):
    return ops.filter_interpolation(x, flow, x)


def splats(x, flow):
    return ops.softsplat(x, flow, None, "avg"), ops.softsplat(x, flow, x[:, :1].exp(), "linear")


def projections(x, flow):
    depth = x[:, :1].round()  # with ties, and weights that are not positive
    return ops.depth_flow_projection(flow, depth), ops.min_depth_flow_projection(flow, depth, True)


@pytest.mark.parametrize(
    "warp", [warps, lookups, *map(slow, [other_resamplings, filters, splats, projections])]
)
def test_flow_that_is_not_finite(warp):
    exported = Exported(warp, torch.randn(2, 4, 5, 6), wild_flow(2, 5, 6))
    for batch, *frame in [(3, 9, 7), (2, 1, 12), (2, 12, 1)]:
        exported.check(torch.randn(batch, 4, *frame), wild_flow(batch, *frame))


def test_roi_crop_of_wild_grids_and_of_none():
    x, grid = torch.randn(2, 4, 5, 6), spoilt(3 * torch.rand(6, 3, 4, 2) - 1.5, WILD)
    exported = Exported(nn.RoICrop(), x, grid, varying=[(0, 2, 3), (0,)])
    exported.check(torch.randn(3, 4, 7, 1), grid)
    exported.check(x, grid)
    exported.check(x, grid[:0])


def test_cost_volumes_with_every_setting():
    def volumes(first, second):
        return (
            ops.correlation(first, second, [3, 2], [2, 4], [2, 3], [4, 1], [2, 1], [3, 7]),
            ops.flownet_correlation(first, second, 1, 4, 3, 2, 2),
        )

    maps = whole((2, 3, 3, 9, 50)).float()
    Exported(volumes, *maps, varying=[(), ()]).check(*maps)


def test_a_nan_reaches_only_the_sums_that_use_it():
    def sums(x, y):
        kernels = y[..., 2:, 2:]
        return ops.correlation(y, x, patch_size=[1, 3]), ops.separable_conv(x, kernels, kernels)

    x, y = whole((2, 2, 3, 35, 20)).float()
    Exported(sums, x, y, varying=[(), ()]).check(spoilt(x, [nan]), y)


def test_sizes_of_real_networks_take_few_nodes():
    x, kernels = torch.randn(1, 3, 60, 70) / 4, torch.rand(1, 51, 10, 20) / 8

    def layers(x, kernels):
        return ops.flownet_correlation(x, x, 20, 1, 20, 1, 2), ops.separable_conv(x, *[kernels] * 2)

    exported = Exported(layers, x, kernels, varying=[(), ()])
    assert len(exported.node_types) < 150
    exported.check(x, kernels)


def test_rectified_convolutions():
    model = torch.nn.Sequential(
        nn.RFConv2d(2, 2, 5, padding=4, dilation=2),
        nn.RFConv2d(2, 2, (3, 7), stride=(1, 2), padding=(5, 3), average_mode=True),
    )
    exported = Exported(model, torch.randn(2, 2, 12, 11))
    exported.check(torch.randn(1, 2, 3, 20))


class Norms(torch.nn.ModuleList):
    def forward(self, x):
        return [norm(x.clone()) for norm in self], self[1](x, residual=x)


def test_batch_norms():
    norms = Norms(nn.SyncBatchNorm(4, activation=name) for name in ACTIVATIONS)
    norms.append(nn.SyncBatchNorm(4, affine=False))
    norms.append(nn.SyncBatchNorm(4, activation="elu", slope=0.5, inplace=True))
    for inplace in (False, True):
        norms.append(nn.SyncBatchNorm(4, track_running_stats=False, inplace=inplace))
    for tensor in norms.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor))
    Exported(norms, torch.randn(3, 4)).check(4 * torch.randn(9, 4))


def test_batch_norm_in_place_keeps_its_weight_from_zero():
    norm = nn.SyncBatchNorm(4, inplace=True)
    norm.weight.data = torch.tensor([0, -1e-7, 1e-7, -2e-5])
    model = torch.nn.Sequential(torch.nn.Tanh(), norm)
    Exported(model, torch.randn(3, 4)).check(torch.randn(9, 4), rtol=1e-5, atol=0)


def test_deformable_operators_with_groups_and_wild_positions():
    window = {"stride": [2, 1], "padding": [1, 2], "dilation": [1, 2]}
    levels = torch.tensor([[3, 4], [2, 2], [9, 9]]), torch.tensor([0, 12, 16])

    def both(input, offset, weight, value, locations):
        convolved = ops.deform_conv2d(input, offset, weight, **window)
        return convolved, ops.ms_deform_attn(value, *levels, locations, locations[..., 0] * 0 + 1)

    def tensors(batch):
        offset = spoilt(torch.randn(batch, 18, 4, 5), WILD)
        locations = spoilt(torch.rand(batch, 7, 2, 3, 2, 2), [1e30, -(2.0**31)])
        value = torch.randn(batch, 20, 2, 3)
        return torch.randn(batch, 6, 5, 5), offset, torch.randn(4, 3, 1, 3), value, locations

    Exported(both, *tensors(2), varying=[(0,), (0,), (), (0,), (0,)]).check(*tensors(3))
