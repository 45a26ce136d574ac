"""The cards that the kernels are compiled for."""

from typing import NamedTuple


class Card(NamedTuple):
    capability: int | str
    shared_kib: int
    """The most shared memory that one program can have."""
    tensor_cores: str
    """A pattern for the instructions that use them."""


CARDS = {
    "sm_80": Card(80, 163, r"mma\.sync"),
    "sm_86": Card(86, 99, r"mma\.sync"),
    "sm_89": Card(89, 99, r"mma\.sync"),
    "sm_90": Card(90, 227, r"wgmma\.mma_async|mma\.sync"),
    "sm_100": Card(100, 227, r"tcgen05\.mma|mma\.sync"),
    "sm_120": Card(120, 99, r"mma\.sync"),
    "gfx942": Card("gfx942", 64, r"v_mfma_"),
}
