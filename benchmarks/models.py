"""Whole models under `perfkernels.accelerate`. Each is its library's own class, with fewer blocks.

The tracked shapes have two blocks, and the full grid has the depths of the published table.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.peers import liger_llama
from perftrack import ModelBenchmark, Shape, require


class _Accelerated(ModelBenchmark):
    version = "1"

    def setup(self, shape: Shape) -> None:
        if shape.small and self.device.type == "cuda":
            raise NotImplementedError("this shape is for a CPU")
        super().setup(shape)

    def optimize(self, model: nn.Module, weight_gradient: str = "16-bit") -> None:
        require("perfkernels", "accelerate")(model, weight_gradient=weight_gradient, verbose=False)

    def peers(self) -> Mapping[str, Callable[[Any], object]]:
        peers = super().peers()
        return peers if self.device.type == "cuda" else {"eager": peers["eager"]}


class ViT(_Accelerated):
    """timm's ViT-H/14."""

    shapes = [Shape(blocks=2, batch=128, width=1280)]
    full_grid = [Shape(blocks=8, batch=batch, width=1280) for batch in (128, 32)]

    def model(self, blocks: int, width: int) -> nn.Module:
        return self.library("timm").create_model("vit_huge_patch14_224", depth=blocks, embed_dim=width)

    def inputs(self, batch: int) -> tuple[Tensor]:
        return (self.randn(batch, 3, 224, 224),)


class DiT(_Accelerated):
    """diffusers' DiT-XL/2, whose heads have 72 features."""

    shapes = [
        Shape(blocks=1, batch=2, heads=4, side=8, small=True),
        Shape(blocks=2, batch=128, heads=16, side=32),
    ]
    full_grid = [Shape(blocks=8, batch=128, heads=16, side=32)]

    def model(self, blocks: int, heads: int, side: int) -> nn.Module:
        sizes = {"num_layers": blocks, "num_attention_heads": heads, "sample_size": side, "out_channels": 8}
        model = self.library("diffusers").DiTTransformer2DModel(**sizes)
        for block in model.transformer_blocks:
            block.norm1.emb.class_embedder.dropout_prob = 0
        return model

    def inputs(self, batch: int, side: int) -> tuple[Tensor, ...]:
        timesteps, labels = torch.randint(1000, (2, batch))
        return self.randn(batch, 4, side, side), timesteps, labels


class Bert(_Accelerated):
    """transformers' BERT-large, on sequences whose lengths are spread evenly from 16 tokens."""

    modes = ("step", "forward")
    shapes = [
        Shape(blocks=1, batch=4, tokens=32, width=128, small=True),
        Shape(blocks=2, batch=64, tokens=512, width=1024),
    ]
    full_grid = [Shape(blocks=8, batch=64, tokens=512, width=1024)]

    def model(self, blocks: int, width: int) -> nn.Module:
        transformers = self.library("transformers")
        config = transformers.BertConfig(
            hidden_size=width,
            intermediate_size=4 * width,
            num_attention_heads=width // 64,
            num_hidden_layers=blocks,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )
        return transformers.BertModel(config, add_pooling_layer=False)

    def inputs(self, batch: int, tokens: int) -> dict[str, Tensor]:
        lengths = torch.linspace(16, tokens, batch).round()
        mask = torch.arange(tokens) < lengths[:, None]
        return {"input_ids": torch.randint(1, 30522, (batch, tokens)) * mask, "attention_mask": mask.long()}

    def output_mask(self, inputs: dict[str, Tensor]) -> Tensor:
        return inputs["attention_mask"][..., None]


class Sana(_Accelerated):
    """diffusers' Sana 1.6B."""

    modes = ("forward",)
    shapes = [
        Shape(blocks=1, batch=2, width=224, side=4, text=8, small=True),
        Shape(blocks=2, batch=16, width=2240, side=32, text=300),
    ]
    full_grid = [Shape(blocks=6, batch=batch, width=2240, side=32, text=300) for batch in (16, 2)]

    def model(self, blocks: int, width: int, side: int) -> nn.Module:
        return self.library("diffusers").SanaTransformer2DModel(
            num_layers=blocks,
            num_attention_heads=width // 32,
            num_cross_attention_heads=width // 112,
            cross_attention_dim=width,
            sample_size=side,
        )

    def inputs(self, batch: int, side: int, text: int) -> tuple[Tensor, ...]:
        return self.randn(batch, 32, side, side), self.randn(batch, text, 2304), torch.randint(1000, (batch,))


class Llama(_Accelerated):
    """transformers' Llama 3 8B, without its output head."""

    parameter_dtype = torch.bfloat16
    tolerance = 0.1  # with these random weights, int8 is 7% from eager, and fp8 19%
    shapes = [
        Shape(blocks=1, batch=2, tokens=16, width=128, vocabulary=256, small=True),
        Shape(blocks=2, batch=4, tokens=2048, width=4096, vocabulary=128256),
    ]
    full_grid = [Shape(blocks=2, batch=8, tokens=2048, width=4096, vocabulary=128256)]

    def model(self, blocks: int, width: int, vocabulary: int) -> nn.Module:
        transformers, heads = self.library("transformers"), max(width // 128, 4)
        config = transformers.LlamaConfig(
            vocab_size=vocabulary,
            hidden_size=width,
            intermediate_size=width * 7 // 2,
            num_attention_heads=heads,
            num_key_value_heads=heads // 4,
            num_hidden_layers=blocks,
            use_cache=False,
        )
        return transformers.LlamaModel(config)

    def inputs(self, batch: int, tokens: int, vocabulary: int) -> tuple[Tensor]:
        return (torch.randint(vocabulary, (batch, tokens)),)

    def peers(self) -> Mapping[str, Callable[[Any], object]]:
        return {**super().peers(), "liger": liger_llama}
