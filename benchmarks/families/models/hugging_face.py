"""Hugging Face's models with deformable attention, from their default configurations."""

import transformers
from torch import Tensor, nn

from harness.sizes import capped

PREFIXES = {
    "Deformable DETR": "DeformableDetr",
    "Grounding DINO": "GroundingDino",
    "Mask2Former": "Mask2Former",
    "RT-DETR": "RTDetr",
}


class WithoutHeads(nn.Module):
    """From images to the decoder's last hidden state."""

    def __init__(self, name: str) -> None:
        super().__init__()
        prefix = PREFIXES[name]
        backbone = resnet50(4 if prefix == "Mask2Former" else 3)
        config = getattr(transformers, f"{prefix}Config")(backbone_config=backbone)
        # In tests, as few layers and queries as each model takes.
        limits = {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 4}
        config.update({key: capped(getattr(config, key), most) for key, most in limits.items()})
        self.has_text = prefix == "GroundingDino"
        if self.has_text:
            text = config.text_config
            text.update({"num_hidden_layers": capped(text.num_hidden_layers, 1)})
        self.model = getattr(transformers, f"{prefix}Model")(config)

    def forward(self, images: Tensor) -> Tensor:
        text = {}
        if self.has_text:  # "a cat. a dog.", to BERT's tokenizer
            tokens = [101, 1037, 4937, 1012, 1037, 3899, 1012, 102]
            text["input_ids"] = images.new_tensor([tokens] * len(images)).long()
        outputs = self.model(images, **text)
        name = "last_hidden_state"
        state: Tensor = outputs.get(name, outputs.get(f"transformer_decoder_{name}"))
        return state


def resnet50(stages: int) -> object:
    """Its last stages. Naming a backbone also keeps transformers from downloading one."""
    depths = [capped(depth, 1) for depth in (3, 4, 6, 3)]
    settings = {"depths": depths, "out_indices": list(range(5 - stages, 5))}
    return transformers.ResNetConfig.from_dict(settings)
