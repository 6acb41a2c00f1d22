"""Every old module name, and what that module holds."""

import functools

from torch import nn

import encoding_ops.nn
from encoding_ops import functional
from encoding_ops.compat._adapters import (
    abn,
    abn_functions,
    abn_groups,
    batchnorm,
    batchnorm_functions,
    batchnorm_unbiased,
    cython,
    dain,
    deformable_attention,
    deformable_convolution,
    detectron,
    detectron_native,
    detectron_xfrom,
    encoding,
    encoding_native,
    encoding_over_positions,
    flow,
    flow_native,
    mmcv_focal_loss,
    mmcv_native,
    mmcv_roi_align,
    mmcv_roi_pool,
    splatting,
)
from encoding_ops.compat._generations import NEWEST, Generation

Names = dict[str, object]

FLOWNET_CORRELATION = "networks.correlation_package.correlation"
# These two are not names to import. They replace the copies that _copies.py tells by their files.
INPLACE_ABN_0 = "inplace_abn 0.x"
SOFTSPLAT_2020 = "softsplat of 2020"
# mmcv checks at import that each of its functions exists, so those that we lack raise when called.
MMCV = "mmcv._ext"
# DCNv2's extension. The name is common, so it is served only to a file of DCNv2's name.
DCN_V2, DCN_V2_FILE = "_ext", "dcn_v2.py"
# A fork keeps functions of its own in these files. Ours replace only those of the same name.
OVERLAID = frozenset(
    f"encoding.functions.{file}" for file in ("customize", "dist_syncbn", "encoding", "syncbn")
)
# These have common names, so each is served only where one of its sources lies in its package.
SOURCES = {
    "utils.cython_bbox": ["cython_bbox.pyx", "bbox.pyx"],
    "utils.cython_nms": ["cython_nms.pyx"],
    "model._C": ["csrc/ROIAlign.h"],
}
_VERSIONS = {"0.4": "0.4", "0.5": "0.5", "fastfcn": "0.5", "1.0": "1.0", "2021": "1.2"}


def _take(adapters: object, names: str) -> Names:
    return {name: getattr(adapters, name) for name in names.split()}


def _encoding_functions(generation: Generation) -> Names:
    local_batch_norm = functools.partial(
        batchnorm_functions.LocalBatchNorm, returns_running=generation == "2021"
    )
    return {
        **_take(encoding, "scaled_l2 aggregate pairwise_cosine rectify"),
        **_take(batchnorm_functions, "moments sum_square batchnormtrain normalization"),
        **_take(batchnorm_functions, "dist_syncbatchnorm"),
        "syncbatchnorm": local_batch_norm(in_place=False),
        "inp_syncbatchnorm": local_batch_norm(in_place=True),
        "scaledL2": encoding.scaled_l2,
        "NonMaxSuppression": encoding_native.non_max_suppression,
    }


def _encoding_syncbn(generation: Generation) -> Names:
    aliases = batchnorm if generation in ("1.0", "2021") else batchnorm_unbiased
    return {
        **_take(batchnorm_unbiased if generation == "fastfcn" else batchnorm, "SyncBatchNorm"),
        **_take(aliases, "BatchNorm1d BatchNorm2d BatchNorm3d"),
        **_take(batchnorm, "DistSyncBatchNorm BatchNorm"),
        **_take(nn, "Module Sequential Conv1d Conv2d ConvTranspose2d Linear ReLU Sigmoid"),
        **_take(nn, "MaxPool2d AvgPool2d AdaptiveAvgPool2d Dropout2d"),
    }


def _pytorch_encoding(generation: Generation) -> dict[str, Names]:
    version: Names = {"__version__": f"{_VERSIONS[generation]}+encoding.ops"}
    scaled = encoding_over_positions if generation == "0.4" else encoding
    codebooks = _take(scaled, "Encoding EncodingDrop") | _take(encoding_ops.nn, "EncodingCosine")
    convolution = _take(encoding_ops.nn, "RFConv2d")
    syncbn = _encoding_syncbn(generation)
    native = _take(encoding_native, "non_max_suppression roi_align_forward roi_align_backward")
    gpu = native | _take(encoding_native, "box_encoder random_horiz_flip")
    functions = _encoding_functions(generation)
    return {
        "encoding": version,
        "encoding.version": version,
        "encoding.functions": functions,
        **dict.fromkeys(OVERLAID, functions),
        "encoding.functions.rectify": _take(encoding, "rectify"),
        "encoding.nn": codebooks | convolution | syncbn,
        "encoding.nn.encoding": codebooks,
        "encoding.nn.rectify": convolution,
        "encoding.nn.syncbn": syncbn,
        "encoding.cpu": native,
        "encoding.gpu": gpu,
        "encoding.lib": {},
        "encoding.lib.cpu": native,
        "encoding.lib.gpu": gpu,
        "rfconv": convolution,
        "rfconv.nn": convolution,
        "rfconv.function": _take(encoding, "rectify"),
    }


def _optical_flow() -> dict[str, Names]:
    sampler = {
        **_take(encoding_ops.nn, "SpatialCorrelationSampler"),
        "spatial_correlation_sample": functional.correlation,
    }
    flownet = {
        "correlation": _take(flow, "Correlation CorrelationFunction"),
        "resample2d": _take(flow, "Resample2d Resample2dFunction"),
        "channelnorm": _take(flow, "ChannelNorm ChannelNormFunction"),
    }
    return {
        "spatial_correlation_sampler": sampler,
        "spatial_correlation_sampler.spatial_correlation_sampler": (
            sampler | _take(flow, "SpatialCorrelationSamplerFunction")
        ),
        **{
            f"networks.{layer}_package.{folder}{layer}": names
            for layer, names in flownet.items()
            for folder in ("", "modules.", "functions.")
        },
        "PWCNet.correlation_package_pytorch1_0.correlation": flownet["correlation"],
        "correlation_package.modules.corr": flownet["correlation"],
        "spatial_correlation_sampler_backend": _take(flow_native.Sampler, "forward backward"),
        "correlation_cuda": _take(flow_native.Correlation, "forward backward"),
        "resample2d_cuda": _take(flow_native.Resample2d, "forward backward"),
        "channelnorm_cuda": _take(flow_native.ChannelNorm, "forward backward"),
        "alt_cuda_corr": _take(flow_native.Lookup, "forward backward"),
    }


def _detectron() -> dict[str, Names]:
    aligners = "RoIAlign RoIAlignAvg RoIAlignMax RoIAlignFunction"
    xfrom = "modeling.roi_xfrom.roi_align"
    return {
        f"{xfrom}.functions.roi_align": _take(detectron_xfrom, "RoIAlignFunction"),
        f"{xfrom}.modules.roi_align": _take(detectron_xfrom, aligners),
        "model.roi_align.functions.roi_align": _take(detectron, "RoIAlignFunction"),
        "model.roi_align.modules.roi_align": _take(detectron, aligners),
        "model.roi_pooling.functions.roi_pool": _take(detectron, "RoIPoolFunction"),
        "model.roi_pooling.modules.roi_pool": _take(detectron, "_RoIPooling RoIPoolFunction"),
        "model.roi_crop.functions.roi_crop": _take(detectron, "RoICropFunction"),
        "model.roi_crop.functions.crop_resize": _take(detectron, "RoICropFunction"),
        "model.roi_crop.modules.roi_crop": _take(detectron, "_RoICrop RoICropFunction"),
        "model.nms.nms_gpu": _take(detectron, "nms_gpu"),
        "model.nms.nms_wrapper": _take(detectron, "nms nms_gpu"),
        "model._C": _take(
            detectron_native,
            "nms roi_align_forward roi_align_backward roi_pool_forward roi_pool_backward",
        ),
        "utils.cython_bbox": _take(cython, "bbox_overlaps bbox_intersections"),
        "utils.cython_nms": _take(cython, "nms soft_nms"),
    }


def _dain() -> dict[str, Names]:
    stems = (
        "FlowProjection DepthFlowProjection minDepthFlowProjection MinDepthFlowProjection "
        "FilterInterpolation Interpolation InterpolationCh SeparableConv SeparableConvFlow"
    )
    rows: dict[str, Names] = {}
    for stem in stems.split():
        package = f"my_package.{stem[0].upper()}{stem[1:]}"
        both = _take(dain, f"{stem}Module {stem}Layer")
        rows.setdefault(package, {}).update(both)
        rows[f"{package}.{stem}Module"] = both
        rows[f"{package}.{stem}Layer"] = _take(dain, f"{stem}Layer")
    return rows


def _inplace_abn() -> dict[str, Names]:
    layers = _take(abn, "ABN InPlaceABN InPlaceABNSync")
    functions = _take(abn_functions, "inplace_abn inplace_abn_sync")
    groups = _take(abn_groups, "active_group set_active_group")
    return {
        "inplace_abn": layers | functions | groups | {"__version__": "1.1.0+encoding.ops"},
        "inplace_abn.abn": layers,
        "inplace_abn.functions": functions,
        "inplace_abn.group": groups,
    }


def _softsplat() -> dict[str, Names]:
    names = _take(splatting, "softsplat softsplat_func FunctionSoftsplat ModuleSoftsplat")
    return {"softsplat": names | {"_FunctionSoftsplat": splatting.softsplat_func}}


def _deformable_convolutions() -> Names:
    return _take(
        deformable_convolution,
        "deform_conv_forward deform_conv_backward_input deform_conv_backward_parameters "
        "modulated_deform_conv_forward modulated_deform_conv_backward",
    )


def _deformable() -> dict[str, Names]:
    attention = _take(deformable_attention, "ms_deform_attn_forward ms_deform_attn_backward")
    return {
        "MultiScaleDeformableAttention": attention,
        "groundingdino._C": attention,
        DCN_V2: _take(deformable_convolution, "dcn_v2_forward dcn_v2_backward"),
        "basicsr.ops.dcn.deform_conv_ext": _deformable_convolutions(),
    }


def _mmcv() -> dict[str, Names]:
    return {
        MMCV: {
            **_take(mmcv_native, "nms softnms correlation_forward correlation_backward"),
            **_take(mmcv_native, "get_compiler_version get_compiling_cuda_version"),
            **_take(mmcv_roi_align, "roi_align_forward roi_align_backward"),
            **_take(mmcv_roi_pool, "roi_pool_forward roi_pool_backward"),
            **_take(mmcv_focal_loss, "sigmoid_focal_loss_forward sigmoid_focal_loss_backward"),
            **_deformable_convolutions(),
            **_take(deformable_attention, "ms_deform_attn_forward"),
            "ms_deform_attn_backward": deformable_attention.backward_into,
        }
    }


def _copies() -> dict[str, Names]:
    return {
        INPLACE_ABN_0: (
            _take(abn_functions.Version0, "inplace_abn inplace_abn_sync")
            | _take(abn_functions, "ACT_RELU ACT_LEAKY_RELU ACT_ELU ACT_NONE")
        ),
        SOFTSPLAT_2020: (
            _softsplat()["softsplat"]
            | _take(splatting.AddingEpsilon, "FunctionSoftsplat ModuleSoftsplat")
        ),
    }


def _parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts))]


def _rows(generation: Generation) -> dict[str, Names]:
    rows = _pytorch_encoding(generation) | _optical_flow() | _detectron() | _dain()
    return rows | _inplace_abn() | _softsplat() | _deformable() | _mmcv()


_ROWS = frozenset(_rows(NEWEST))
PACKAGES = frozenset(parent for row in _ROWS for parent in _parents(row))
# Packages that only lead to a row. Those left out are the user's, and have such common names that
# an import of one must go on failing where there is none.
_USERS_OWN = {
    "networks",
    "PWCNet",
    "model",
    "modeling",
    "utils",
    "mmcv",
    "groundingdino",
    "basicsr",
}
FOLDERS = frozenset(
    name for name in PACKAGES - _ROWS if name not in _USERS_OWN and not name.startswith("basicsr.")
)
NAMES = _ROWS | FOLDERS
# A user's own version of these has more in it, or other conventions, and compiles nothing.
ONLY_IF_MISSING = FOLDERS | {
    "encoding",
    "encoding.version",
    "encoding.nn",
    "encoding.nn.encoding",
    "encoding.nn.rectify",
    "rfconv",
    "rfconv.nn",
    "inplace_abn",
    "inplace_abn.abn",
    "inplace_abn.group",
    "softsplat",
    MMCV,
}


@functools.cache
def modules(generation: Generation) -> dict[str, Names]:
    """What each of ``NAMES`` holds, and what replaces each kind of copy."""
    return {folder: {} for folder in FOLDERS} | _rows(generation) | _copies()


def imported_with(row: str) -> list[str]:
    """The modules that are attributes of their packages once this one has been imported."""
    if row == "encoding.functions":
        return ["encoding.cpu", "encoding.gpu", "encoding.functions.rectify"]
    return sorted(name for name in NAMES if name.rpartition(".")[0] == row)
