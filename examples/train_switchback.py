"""Trains one small transformer twice from the same seed: in bf16, and with SwitchBack layers.

    python examples/train_switchback.py

It models the bytes of Python's standard library, which needs no download. It exits with 1 if the two final
losses differ by more than 1%.
"""

import argparse
import math
import statistics
import sys
import sysconfig
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import perfkernels

HEAD_SIZE = 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class ByteModel(nn.Module):
    def __init__(self, width: int, layers: int, length: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        with torch.autocast(windows.device.type, torch.bfloat16):
            logits = self.head(self.blocks(self.embedding(windows[:, :-1]) + self.positions))
        return functional.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())


def train(windows: Tensor, options: argparse.Namespace, switchback: bool) -> tuple[float, float]:
    """The final loss on held-out windows, and the median seconds of a step with its optimizer update."""
    torch.manual_seed(0)
    order = torch.randperm(len(windows))
    held_out, training = windows[order[: 4 * options.batch]], windows[order[4 * options.batch :]]
    with windows.device:
        model = ByteModel(options.width, options.layers, options.length)
    if switchback:
        perfkernels.convert(model, include="^blocks", min_features=options.width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, betas=(0.9, 0.95), fused=True)
    seconds = []
    for step in range(options.steps):
        batch = training[torch.randint(len(training), (options.batch,))].long()
        done = step / options.steps
        optimizer.param_groups[0]["lr"] = 2e-4 * min(10 * done + 0.01, (1 + math.cos(math.pi * done)) / 2)
        began = time.perf_counter()
        loss = model(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the whole step
        seconds.append(time.perf_counter() - began)
    with torch.no_grad():
        losses = [model(batch.long()).item() for batch in held_out.split(options.batch)]
    return statistics.fmean(losses), statistics.median(seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in {"width": 2048, "layers": 2, "length": 128, "batch": 128, "steps": 200}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)
    windows = data.unfold(0, options.length + 1, options.length + 1)

    (plain, plain_seconds), (int8, int8_seconds) = (train(windows, options, flag) for flag in (False, True))
    print(f"bf16:       final loss {plain:.4f}, {1e3 * plain_seconds:.2f} ms a step")
    print(f"SwitchBack: final loss {int8:.4f}, {1e3 * int8_seconds:.2f} ms a step")
    print(f"Losses differ by {int8 / plain - 1:+.2%}; steps are {plain_seconds / int8_seconds:.2f}× as fast")
    return int(not abs(int8 / plain - 1) <= 0.01)


if __name__ == "__main__":
    sys.exit(main())
