"""What kernels and models have to reach, as a rival's value over ours: over shapes, the geometric mean."""

from typing import NamedTuple

FLOOR = "floor"
STRONGEST = "strongest"
"""As a rival: for each shape, the peer with the lowest value."""


class Target(NamedTuple):
    label: str
    benchmark: str
    shapes: str
    """A regular expression, searched for in a shape's text."""
    rival: str
    """A peer, a limit or the floor."""
    must: float
    aim: float
    headline: bool = False
    """Whether the README has it too, against its strongest peer."""


class Goal(NamedTuple):
    must: float
    aim: float


class Model(NamedTuple):
    label: str
    work: str
    row: dict[str, object]
    """The fields that tell its record from the others of `perftrack bench models`."""
    must: float = 0.0
    aim: float = 0.0
    headline: str = ""
    """Its name in the README, if it is there."""


def _row(benchmark: str, mode: str, **sizes: int) -> dict[str, object]:
    return {"benchmark": benchmark, "mode": mode, **sizes}


_LARGEST, _LARGE = "batch=32 ", "=32768 "
_WIDTHS = "tokens=32768 dim=(1024|2048)"
_MLP, _BLOCK = f"{_WIDTHS} mem_efficient=False", f"{_WIDTHS} heads=8$"
_MODULATE, _NORM = "modulate.Modulate.time", "modulate.LayerNormModulate.time"
_LITE, _MHA = "linear_attention.LiteMLA", "mha.CompositeMHA.time"

# fmt: off
TARGETS = (
    Target("`fused_modulate` forward", f"{_MODULATE}_forward", _LARGEST, FLOOR, 0.92, 0.99),
    Target("`fused_modulate` step", f"{_MODULATE}_step", _LARGEST, FLOOR, 0.90, 0.97),
    Target("`layer_norm_modulate` forward", f"{_NORM}_forward", _LARGEST, FLOOR, 0.85, 0.97),
    Target("`layer_norm_modulate` step", f"{_NORM}_step", _LARGEST, FLOOR, 0.78, 0.93),
    Target("`fused_modulate` forward, wall time", f"{_MODULATE}_wall_forward", "", "eager", 1.0, 1.5),
    Target("Int8 matmul", "switchback.MatmulRowwise.time_forward", _LARGE, "cublas", 1.6, 1.85, True),
    Target("`SwitchBackLinear` step", "switchback.Linear.time_step", "=32768 .*=global", "eager", 1.2, 1.35,
           True),
    Target("`quantize_rowwise`", "quantize.QuantizeRowwise.time_forward", _LARGE, "copy_of_input", 1.25,
           1.33),
    Target("`quantize_columnwise_and_transpose`", "quantize.QuantizeColumnwiseTranspose.time_forward",
           "=16384 ", "copy_of_input", 0.6, 1.0),
    Target("`layer_norm` step", "rowwise.LayerNorm.time_step", _WIDTHS, FLOOR, 0.78, 0.93),
    Target("`SwitchBackMLP` step", "blocks.Mlp.time_step", _MLP, "compiled", 1.25, 1.45, True),
    Target("`SwitchBackMLP` peak", "blocks.Mlp.peakmem_step", _MLP, "compiled", 1.0, 1.4),
    Target("`AttentionBlock` step", "blocks.Attention.time_step", _BLOCK, "compiled", 1.05, 1.25, True),
    Target("`AttentionBlock` peak", "blocks.Attention.peakmem_step", _BLOCK, "compiled", 1.0, 1.3),
    Target("`LiteMLA` forward", f"{_LITE}.time_forward", "batch=16 ", "compiled", 1.55, 1.8, True),
    Target("`LiteMLA` step", f"{_LITE}.time_step", "batch=16 ", "compiled", 1.35, 1.6, True),
    Target("`LiteMLA` forward peak", f"{_LITE}.peakmem_forward", "batch=16 ", "compiled", 1.7, 3.4),
    Target("`LiteMLA` step peak", f"{_LITE}.peakmem_step", "batch=16 ", "compiled", 1.3, 2.0),
    Target("`CompositeMHA`, wall time", f"{_MHA}_wall_forward", "", "torch", 1.3, 2.0, True),
    Target("`CompositeMHA`", f"{_MHA}_forward", "width=1024 heads=(4|16|32) ", "varlen", 1.1, 1.3, True),
)
MODELS = (
    Model("ViT-H/14, 8 blocks", "Training, batch 128", _row("ViT", "step", width=1280, batch=128), 1.3, 1.5,
          "ViT-H training"),
    Model("The same", "Training, batch 32", _row("ViT", "step", width=1280, batch=32), 1.0, 1.25),
    Model("DiT-XL/2, 8 blocks", "Training, 128 latents of 32²", _row("DiT", "step", side=32), 1.2, 1.4,
          "DiT-XL training"),
    Model("BERT-large, 8 layers", "Training, 64 × 512, half of it padding", _row("Bert", "step", width=1024),
          1.9, 2.4, "BERT-large training, on a batch that is half padding"),
    Model("The same", "Inference, the same batch", _row("Bert", "forward", width=1024), 2.0, 2.7,
          "BERT-large inference, likewise"),
    Model("Sana 1.6B, 6 blocks", "Inference, 16 latents of 32²",
          _row("Sana", "forward", width=2240, batch=16), 1.45, 1.75, "Sana inference"),
    Model("The same", "Inference, 2 latents", _row("Sana", "forward", width=2240, batch=2), 1.0, 1.25),
    Model("Llama 3 8B, 2 layers", "Training, 8 × 2048", _row("Llama", "step", width=4096), 1.0, 1.15,
          "Llama 8B training"),
)
OTHER_MODELS = (
    Model("ViT, `width=1024`", "Training, batch 128", _row("ViT", "step", width=1024)),
    Model("DiT-XL/2, `side=64 batch=32`", "Training, 32 latents of 64²", _row("DiT", "step", side=64)),
    Model("BERT, `width=768`", "Training", _row("Bert", "step", width=768)),
    Model("The same", "Inference", _row("Bert", "forward", width=768)),
    Model("Sana, `width=1120`", "Inference, 16 latents", _row("Sana", "forward", width=1120)),
    Model("Llama, `width=2048`", "Training", _row("Llama", "step", width=2048)),
)
# fmt: on
ROTATION_TIME = Goal(1.05, 1.0)
"""Ours over the default recipe's, so lower is better."""
EIGHT_BIT_STEP = Goal(1.55, 1.75)
"""Against eager torch."""
ATTENTION_FORWARD, ATTENTION_STEP = Goal(0.97, 1.1), Goal(0.95, 1.1)
"""Against cuDNN. The step is the one with `deterministic=False`."""

INT8_MATMULS = ("switchback.Matmul",)
INT8_LAYERS = ("switchback.Linear.", "blocks.")
"""These and the matmuls are the benchmarks, by prefix, in which ours computes in int8 and torch in fp16."""

RIVALS = {
    FLOOR: "a copy of the same bytes",
    "eager": "eager torch",
    "compiled": "`torch.compile`",
    "cublas": "fp16 cuBLAS",
    "fp8": "fp8 cuBLAS",
    "cudnn": "SDPA on cuDNN",
    "flash": "SDPA on FlashAttention-2",
    "liger": "Liger",
    "torchao": "torchao's fp8, compiled",
    "sdpa": "SDPA on nested tensors",
    "copy_of_input": "a copy of the input",
    "torch": "`nn.MultiheadAttention` on nested tensors",
    "varlen": "the projections and torch's varlen kernel",
}
