"""A model that holds every layer and calls every public operator, with an output for each."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export import Dim

from encoding_ops import functional, nn

CHANNELS = 4


class EveryOperator(torch.nn.Module):
    """Checkpoints of earlier releases load into it, so a layer or an output is never changed or
    renamed. It is in float64, where devices and compilers agree far within the tolerance."""

    def __init__(self):
        super().__init__()
        self.norm = nn.SyncBatchNorm(CHANNELS, activation="silu")
        self.norm_in_place = nn.SyncBatchNorm(CHANNELS, activation="leaky_relu", inplace=True)
        self.plain_norm = nn.PlainBatchNorm(CHANNELS, activation="elu")

        self.encoding = nn.Encoding(CHANNELS, 3)
        self.encoding_drop = nn.EncodingDrop(CHANNELS, 3)
        self.encoding_cosine = nn.EncodingCosine(CHANNELS, 3)
        self.context = nn.ContextEncoding(CHANNELS, 3)
        self.conv = nn.RFConv2d(CHANNELS, 2, 3, padding=1)

        self.sampler = nn.SpatialCorrelationSampler(patch_size=(1, 3))
        self.flownet = nn.FlowNetCorrelation(1, 1, 1, 1, 1)
        self.pyramid = nn.CorrelationPyramid(num_levels=1, radius=1)
        self.resample = nn.Resample2d()
        self.channel_norm = nn.ChannelNorm()

        self.align = nn.RoIAlign(2, 1.0, 2, aligned=True)
        self.multiscale = nn.MultiScaleRoIAlign(["fine", "coarse"], 2, 2, canonical_scale=48)
        self.pool = nn.RoIPool(2, 1.0)
        self.crop = nn.RoICrop()

        self.project = nn.FlowProjection()
        self.project_by_depth = nn.DepthFlowProjection(fill_holes=True)
        self.project_nearest = nn.MinDepthFlowProjection(fill_holes=True)
        self.filter = nn.FilterInterpolation()
        self.warp = nn.FlowWarp()
        self.separable = nn.SeparableConv()
        self.centroid = nn.SeparableConvFlow()
        self.splat = nn.SoftSplat("soft")

        self.attention = nn.MSDeformAttn(CHANNELS, n_levels=2, n_heads=2, n_points=2)
        self.deform_conv = nn.DeformConv2d(CHANNELS, 2, (1, 2), padding=(0, 1), dilation=2)

        self.double().eval()
        for tensor in self.state_dict().values():
            if tensor.is_floating_point():  # so that no entry can be lost unnoticed
                tensor.add_(torch.rand_like(tensor) / 4)

    def forward(
        self, first: Tensor, second: Tensor, flow: Tensor, rois: Tensor, scores: Tensor
    ) -> dict[str, Tensor]:
        self.pyramid.build_pyramid(first, second)
        outputs = {"pyramid": self.pyramid(flow + 2)}
        outputs.update(self.shareable(first, second, flow, rois, scores))
        return outputs

    def shareable(
        self, first: Tensor, second: Tensor, flow: Tensor, rois: Tensor, scores: Tensor
    ) -> dict[str, Tensor]:
        """All but the pyramid, which keeps a call's maps. Threads may call this at once."""
        outputs = self.syncbn_family(first, second)
        outputs.update(self.encoding_family(first))
        outputs.update(self.correlation_family(first, second, flow))
        outputs.update(self.pooling(first, second, flow, rois))
        outputs.update(self.boxes(rois[:, 1:], scores))
        outputs.update(self.interpolation_family(first, second, flow))
        outputs.update(self.deformable_family(first, second, flow))
        return outputs

    def syncbn_family(self, first: Tensor, second: Tensor) -> dict[str, Tensor]:
        return {
            "norm": self.norm(first, second),
            "norm_in_place": self.norm_in_place(first.clone()),
            "plain_norm": self.plain_norm(first),
            "norm_by_batch": functional.syncbn_forward(second, None, None, None, None),
            "moments": torch.stack(functional.moments(first)),
        }

    def encoding_family(self, image: Tensor) -> dict[str, Tensor]:
        x, codewords = image.flatten(2).transpose(1, 2), self.encoding.codewords
        logits = functional.scaled_l2(x, codewords, self.encoding.scale)
        return {
            "encoding": self.encoding(image),
            "encoding_drop": self.encoding_drop(image),
            "encoding_cosine": self.encoding_cosine(image),
            "context": self.context(image)[0],
            "aggregate": functional.aggregate(logits.sigmoid(), x, codewords),
            "conv": self.conv(image),
            "rectify": functional.rectify(image, image.shape[2:], [3, 3], [1, 1], [1, 1], [1, 1]),
        }

    def correlation_family(self, first: Tensor, second: Tensor, flow: Tensor) -> dict[str, Tensor]:
        return {
            "sampler": self.sampler(first, second),
            "flownet": self.flownet(first, second),
            "local_correlation": functional.local_correlation(first, second, flow + 3, 0),
            "resample": self.resample(second, flow),
            "channel_norm": self.channel_norm(first),
        }

    def pooling(
        self, first: Tensor, second: Tensor, flow: Tensor, rois: Tensor
    ) -> dict[str, Tensor]:
        levels = {"fine": first, "coarse": F.avg_pool2d(second, 2)}
        return {
            "align": self.align(first, rois),
            "multiscale": self.multiscale(levels, [rois[:, 1:]], [(10, 10)]),
            "pool": self.pool(first, rois),
            "roi_sample": functional.roi_sample(first, rois, 2),
            "crop": self.crop(first, flow.permute(0, 2, 3, 1) / 2),
        }

    def boxes(self, boxes: Tensor, scores: Tensor) -> dict[str, Tensor]:
        mask, order = functional.nms_mask(boxes[None], scores[None], 0.25)
        labels = torch.ones_like(scores, dtype=torch.int64).cumsum(0)
        offsets = torch.arange(2, device=boxes.device) * boxes.size(0)
        target_boxes, target_labels = functional.match_anchors(boxes, labels, offsets, boxes + 0.5)
        return {
            "nms": functional.nms(boxes, scores, 0.25),
            "nms_mask": mask,
            "nms_order": order,
            "target_boxes": target_boxes,
            "target_labels": target_labels,
        }

    def interpolation_family(
        self, first: Tensor, second: Tensor, flow: Tensor
    ) -> dict[str, Tensor]:
        depth, taps = second[:, :1].exp(), second[:, 1:].exp()
        return {
            "project": self.project(flow),
            "project_by_depth": self.project_by_depth(flow, depth),
            "project_nearest": self.project_nearest(flow, depth),
            "filter": self.filter(first, flow, second),
            "warp": self.warp(first, flow),
            "separable": self.separable(F.pad(first, [1, 1, 1, 1]), taps, taps / 2),
            "centroid": self.centroid(taps, taps + 1),
            "splat": self.splat(first, flow, depth),
        }

    def deformable_family(self, first: Tensor, second: Tensor, flow: Tensor) -> dict[str, Tensor]:
        pixels = torch.cat([first.flatten(2), second.flatten(2)], 2).transpose(1, 2)
        # The sizes come from tensors, so that no tracer takes them for constants.
        ones = torch.ones_like(first[0, 0], dtype=torch.int64)
        shapes = torch.stack([ones[:, 0].sum(), ones[0].sum()]).expand(2, 2)
        starts = torch.arange(2, device=first.device) * ones.sum()
        points = flow.flatten(2).transpose(1, 2).unsqueeze(2).sigmoid()
        queries = first.flatten(2).transpose(1, 2)
        return {
            "attention": self.attention(queries, points, pixels, shapes, starts),
            "deform_conv": self.deform_conv(first, second * 3, flow),
        }


def random_inputs(batch=2, height=8, width=8, boxes=2, device="cpu"):
    """The sides are from 8 to 14, for which `multiscale` infers the same scales."""
    corners, sides = 3 * torch.rand(2, boxes, 2)
    inputs = {
        "first": torch.randn(batch, CHANNELS, height, width) / 2,
        "second": torch.randn(batch, CHANNELS, height, width) / 2,
        "flow": torch.randn(batch, 2, height, width),
        "rois": torch.cat([torch.randint(batch, (boxes, 1)), corners, corners + sides + 2], 1),
        "scores": torch.rand(boxes),
    }
    return {name: tensor.to(device, torch.float64) for name, tensor in inputs.items()}


def outputs_and_gradients(model, inputs, names=None):
    """The named outputs, by default all, and the gradients of the sum of their sines."""
    leaves = {name: inputs[name].detach().requires_grad_() for name in ("first", "second", "flow")}
    outputs = model(*(inputs | leaves).values())
    outputs = {name: outputs[name] for name in names or outputs}
    loss = sum(output.sin().sum() for output in outputs.values() if output.requires_grad)
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    return {
        "outputs": {name: output.detach() for name, output in outputs.items()},
        "gradients": dict(zip(leaves, gradients, strict=True)),
    }


def exported_for_any_size(model, device="cpu"):
    image, boxes = dict.fromkeys([0, 2, 3], Dim.DYNAMIC), {0: Dim.DYNAMIC}
    inputs = tuple(random_inputs(device=device).values())
    # Older compilers accept a size that depends on values only on request.
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        sizes = [image] * 3 + [boxes] * 2
        return torch.export.export(model, inputs, dynamic_shapes=sizes, strict=False)
