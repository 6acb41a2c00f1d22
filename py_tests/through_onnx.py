"""Exports a function or a model to ONNX, and runs it in onnxruntime."""

import onnx
import onnxruntime
import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from samples import IMAGE

EXPORTS = hasattr(torch.onnx, "ops")
needs_exporter = pytest.mark.skipif(not EXPORTS, reason="this torch's exporter cannot be extended")
quiet = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def dynamic_shapes(tensors, varying=None):
    """By default an image's batch and frame vary, and any other tensor's first dimension."""
    if varying is None:
        varying = [IMAGE if tensor.dim() == 4 else (0,) for tensor in tensors]
    return (tuple(dict.fromkeys(dims, Dim.DYNAMIC) for dims in varying),)


class Exported:
    """`prepare` may turn the model into an ExportedProgram first."""

    def __init__(self, function, *tensors, varying=None, prepare=None, **options):
        self.model = Function(function).eval()
        tensors = tuple(tensor.detach().clone() for tensor in tensors)
        shapes = dynamic_shapes(tensors, varying)
        source = prepare(self.model, tensors, dynamic_shapes=shapes) if prepare else self.model
        self.proto = torch.onnx.export(
            source, tensors, dynamic_shapes=shapes, dynamo=True, verbose=False, **options
        ).model_proto
        onnx.checker.check_model(self.proto, full_check=True)
        assert {node.domain for node in self.proto.graph.node} <= {""}
        self.node_types = [node.op_type for node in self.proto.graph.node]

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        settings.log_severity_level = 3
        self.session = onnxruntime.InferenceSession(self.proto.SerializeToString(), settings)

    def __call__(self, *tensors):
        slots = zip(self.proto.graph.input, tensors, strict=True)
        feeds = {slot.name: tensor.detach().contiguous().numpy() for slot, tensor in slots}
        return [torch.from_numpy(output) for output in self.session.run(None, feeds)]

    @torch.no_grad()
    def expected(self, *tensors):
        return tree_leaves(self.model(*(tensor.clone() for tensor in tensors)))

    def check(self, *tensors, **tolerances):
        assert_close(self(*tensors), self.expected(*tensors), equal_nan=True, **tolerances)
