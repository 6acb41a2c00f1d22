"""`optimize` on torchvision's deformable convolution and Hugging Face's deformable attention."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from comparing import compare, operators_run_by
from encoding_ops import optimize, unoptimize

torchvision = pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")


def convolution_and_inputs(device, dtype):
    layer = torchvision.ops.DeformConv2d(8, 4, 3, padding=1, groups=2).to(device, dtype)
    return layer, [torch.randn(2, n, 5, 6, device=device, dtype=dtype) for n in (8, 36, 18)]


def test_convolution(device):
    layer, (input, *samples) = convolution_and_inputs(device, torch.float64)
    report = compare(layer, input.contiguous(memory_format=torch.channels_last), *samples)
    assert report == {"deform_conv2d": "ours"}


def test_convolution_keeps_its_dtype_under_autocast(device):
    layer, inputs = convolution_and_inputs(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        assert_close(optimize(copy.deepcopy(layer))(*inputs), layer(*inputs), atol=0.05, rtol=0)


def backbone(stages):
    sizes = {"embedding_size": 8, "hidden_sizes": [32] * 4, "depths": [1] * 4}
    return transformers.ResNetConfig(**sizes, out_indices=list(range(5 - stages, 5)))


LAYERS = {"encoder_layers": 1, "decoder_layers": 1, "num_queries": 5}
SMALL = LAYERS | {"d_model": 32, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
TEXT = {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 1100}
CONFIGS = {
    "DeformableDetr": lambda: SMALL | {"backbone_config": backbone(3)},
    "GroundingDino": lambda: (
        SMALL | {"backbone_config": backbone(3), "text_config": TEXT, "decoder_layers": 2}
    ),
    "RTDetr": lambda: (
        SMALL
        | {"backbone_config": backbone(3), "encoder_hidden_dim": 32}
        | dict.fromkeys(["encoder_in_channels", "decoder_in_channels"], [32] * 3)
    ),
    "Mask2Former": lambda: (
        LAYERS
        | {"backbone_config": backbone(4), "decoder_layers": 2}
        | dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim"], 32)
    ),
}


class Outputs(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        config = getattr(transformers, f"{name}Config")(**CONFIGS[name]())
        self.model = getattr(transformers, f"{name}Model")(config)
        self.has_text = name == "GroundingDino"
        for key, parameter in self.named_parameters():
            if "sampling_offsets" in key:  # or the samples lie on pixels, where gradients jump
                parameter.detach().add_(torch.randn_like(parameter) / 8)

    def forward(self, images):
        tokens = torch.tensor([[101, 7, 1012, 102]] * len(images), device=images.device)
        outputs = self.model(images, **{"input_ids": tokens} if self.has_text else {})
        return outputs.get(
            "last_hidden_state", outputs.get("transformer_decoder_last_hidden_state")
        )


@pytest.mark.parametrize("name", CONFIGS)
def test_attention(device, name):
    model = Outputs(name).to(device, torch.float64).eval()
    images = torch.randn(2, 3, 64, 96, device=device, dtype=torch.float64)
    assert "ours" in compare(model, images).values()

    optimized = pickle.loads(pickle.dumps(optimize(copy.deepcopy(model))))
    with torch.inference_mode():
        operators = operators_run_by(lambda: optimized(images[..., :64]))
    assert "encoding::ms_deform_attn" in operators
    assert "aten::grid_sampler_2d" not in operators
    optimized(images[..., :64]).sum().backward()

    restored = unoptimize(optimized)
    assert list(map(type, restored.modules())) == list(map(type, model.modules()))
