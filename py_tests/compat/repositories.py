"""Small fakes of the old projects, with their folder layouts. Whatever would build, raises."""

from textwrap import dedent

BUILDS = "raise RuntimeError('this would compile')"

_FUNCTIONS = {
    "0.4": {
        "encoding": "def aggregate(A, X, C): ...\ndef scaledL2(X, C, S): ...",
        "syncbn": "def sum_square(input): ...\ndef batchnormtrain(*arguments): ...",
    },
    "0.5": {
        "encoding": "def aggregate(A, X, C): ...\ndef scaled_l2(X, C, S): ...",
        "syncbn": '"""normalization, \\d"""\ndef batchnormtrain(*arguments): ...',
    },
    "fastfcn": {"syncbn": "class Normalization: apply = 0\nnormalization = Normalization.apply"},
    **{
        generation: {
            "syncbn": dedent(f"""
                class moments_:
                    def forward(ctx, x): return mean, mean_square
                class syncbatchnorm_:
                    apply = None
                    def forward(ctx, x): return {result}
                    def backward(ctx, dy): return dx, None, None
                syncbatchnorm = syncbatchnorm_.apply
            """)
        }
        for generation, result in [("1.0", "y"), ("2021", "y, running_mean, running_var")]
    },
}


def write(root, files):
    for name, text in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text))
    return root


def inside(folder, files):
    return {f"{folder}/{name}": text for name, text in files.items()}


def packages(*folders):
    return {f"{folder}/__init__.py": "" for folder in folders}


def pytorch_encoding(generation):
    """A fork's checkout: it has layers of its own, and no version.py."""
    distances, axis = ("scaledL2", 1) if generation == "0.4" else ("scaled_l2", 2)
    functions = {
        f"functions/{name}.py": f"{text}\nfrom .. import lib"
        for name, text in _FUNCTIONS[generation].items()
    }
    files = {
        "__init__.py": "from .version import __version__\nfrom . import nn, functions, models",
        "lib/__init__.py": BUILDS,
        "functions/__init__.py": "from .syncbn import *",
        "functions/own.py": "ANSWER = 42",
        "nn/__init__.py": "from .encoding import *\nfrom .syncbn import *",
        "nn/syncbn.py": BUILDS,
        "nn/encoding.py": f"""
            import torch
            from ..functions import {distances}, aggregate

            class Encoding(torch.nn.Module):
                def __init__(self, D, K):
                    super().__init__()
                    self.codewords = torch.nn.Parameter(torch.randn(K, D))
                    self.scale = torch.nn.Parameter(-torch.rand(K))

                def forward(self, X):
                    X = X.flatten(2).transpose(1, 2)
                    A = {distances}(X, self.codewords, self.scale).softmax({axis})
                    return aggregate(A, X, self.codewords)
        """,
        "models/__init__.py": """
            from ..nn import BatchNorm2d, Conv2d, Encoding, Sequential

            def net():
                return Sequential(Conv2d(3, 4, 1), BatchNorm2d(4), Encoding(4, 2))
        """,
    }
    return inside("encoding", files | functions)


RFCONV = {
    "rfconv/__init__.py": "from .nn import RFConv2d",
    "rfconv/lib/__init__.py": BUILDS,
    "rfconv/function.py": "from . import lib",
    "rfconv/nn.py": "from .function import rectify\nclass RFConv2d: ...",
    "rfconv/models/__init__.py": "PRETRAINED = True",
}

OLD_STYLE_CORRELATION = """
    import torch, correlation_cuda

    class CorrelationFunction(torch.autograd.Function):
        def __init__(self, pad_size=3): ...
        def forward(self, input1, input2): ...
"""

FLOWNET2 = {
    **packages("networks"),
    **packages(*(f"networks/{x}_package" for x in ("correlation", "resample2d", "channelnorm"))),
    "networks/correlation_package/correlation.py": OLD_STYLE_CORRELATION,
    "networks/resample2d_package/resample2d.py": BUILDS,
    "networks/channelnorm_package/channelnorm.py": BUILDS,
    "networks/FlowNetC.py": """
        from .channelnorm_package.channelnorm import ChannelNorm
        from .correlation_package.correlation import Correlation
        from .resample2d_package.resample2d import Resample2d

        def error(first, second):
            flow = Correlation(4, 1, 4, 1, 2, 1)(first, second)[:, :2]
            return ChannelNorm()(first - Resample2d()(second, flow))
    """,
}

NATIVE_SOURCES = dict.fromkeys(
    ["utils/cython_bbox.pyx", "utils/cython_nms.pyx", "model/csrc/ROIAlign.h"], ""
)

DETECTRON = inside(
    "lib",
    {
        **packages("model", "model/nms", "model/roi_crop", "model/roi_crop/functions", "modeling"),
        **packages("modeling/roi_xfrom", "modeling/roi_xfrom/roi_align"),
        **packages("modeling/roi_xfrom/roi_align/functions"),
        "model/nms/nms_wrapper.py": BUILDS,
        "model/roi_crop/functions/roi_crop.py": BUILDS,
        "model/roi_crop/functions/gridgen.py": "class AffineGridGenFunction: ...",
        "modeling/roi_xfrom/roi_align/functions/roi_align.py": BUILDS,
        "modeling/model_builder.py": """
            from model.nms.nms_wrapper import nms
            from model.roi_crop.functions.gridgen import AffineGridGenFunction
            from model.roi_crop.functions.roi_crop import RoICropFunction
            from modeling.roi_xfrom.roi_align.functions.roi_align import RoIAlignFunction
        """,
    },
)

DAIN = {
    **packages("PWCNet/correlation_package_pytorch1_0"),
    "PWCNet/__init__.py": "from .PWCNet import *",
    "PWCNet/PWCNet.py": "from .correlation_package_pytorch1_0.correlation import Correlation",
    "PWCNet/correlation_package_pytorch1_0/correlation.py": OLD_STYLE_CORRELATION,
    "my_package/compiler_args.py": "nvcc_args = []",
    "my_package/FlowProjection/__init__.py": "from .FlowProjectionModule import *",
    "my_package/FlowProjection/FlowProjectionModule.py": "import flowprojection_cuda",
    "networks/__init__.py": "from .DAIN import *",
    "networks/DAIN.py": """
        import PWCNet
        from my_package.compiler_args import nvcc_args
        from my_package.FilterInterpolation import FilterInterpolationModule
        from my_package.FlowProjection import FlowProjectionModule
    """,
}

# The folder of sources, which Python would take for a namespace package.
RAFT = {"alt_cuda_corr/setup.py": BUILDS, "alt_cuda_corr/correlation.cpp": ""}
