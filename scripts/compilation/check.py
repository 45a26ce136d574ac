"""Compiles for one card with the Triton on the path, and checks the binaries.

Run as `python -m scripts.compilation.check CARD CALLS...`, where each of CALLS is a function of `calls.py`.
On its own, `each_kernel` compiles only the first form of each kernel that it reaches.
"""

import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import perfkernels
from scripts.compilation import calls
from scripts.compilation.cards import CARDS, Card
from scripts.offline import compile_only

_MOST_THREADS = 1024


def faults_of(binary: Any, card: Card) -> Iterator[str]:
    metadata = binary.metadata
    if metadata.shared > card.shared_kib * 1024:
        yield f"needs {metadata.shared} bytes of shared memory"
    if metadata.num_warps * metadata.target.warp_size > _MOST_THREADS:
        yield f"has more than {_MOST_THREADS} threads"
    if (getattr(metadata, "tmem_size", None) or 0) > 512:
        yield "needs more tensor memory than there is"
    layouts, code = binary.asm["ttgir"], binary.asm.get("ptx") or binary.asm["amdgcn"]
    # A product in a blocked layout runs on the ordinary cores. Linear attention asks for that in its widest
    # fp32 heads, which would not fit shared memory otherwise.
    plain = re.findall(r"= tt\.dot .*-> tensor<\w+, #blocked\d*>", layouts)
    unasked = [line for line in plain if "inputPrecision" in line or not re.search(r"xf32, .* \* ", line)]
    multiplies = len(re.findall(r"tt\.dot |warp_group_dot |tc_gen5_mma ", layouts)) > len(plain)
    if unasked or (multiplies and not re.search(card.tensor_cores, code)):
        yield "multiplies without tensor cores"
    if "matmul" in binary.name and not multiplies:
        yield "has no matmul"
    if has_unkept_barrier(layouts):
        yield "has a barrier whose memory can be reused"


def has_unkept_barrier(ttgir: str) -> bool:
    """Triton gives a dead barrier's memory to other data, and the card may write the barrier back over that.

    A barrier is safe if it is passed to the warps, and so lives to their end, or if Triton invalidates it.
    """
    barriers = set(re.findall(r"(%\w+) = ttg\.local_alloc : \(\) -> !ttg\.memdesc<\d+x1xi64", ttgir))
    passed = set(re.findall(r"%\w+", "".join(re.findall(r"ttg\.warp_specialize\(.*?\)", ttgir, re.DOTALL))))
    return bool(barriers - passed) and "inval_barrier" not in ttgir


def kernel_names(tuned: bool = True) -> list[str]:
    """Each as "MODULE:FUNCTION". A kernel is a function that a launch names."""
    package = Path(perfkernels.__file__).parent
    host = "".join(path.read_text() for path in package.rglob("*.py") if "_kernels" not in path.name)
    files = [*package.glob("*/_kernels*.py"), package / "_device/sums.py"]
    return [
        f"{path.parent.name}.{path.stem}:{name}"
        for path in sorted(files)
        if tuned or not path.stem.endswith("_hopper")
        for name in re.findall(r"^def (\w+)", path.read_text(), re.MULTILINE)
        if re.search(f'[:"]{name}"', host)
    ]


def unreached(binaries: Sequence[Any], tuned: bool) -> set[str]:
    """The kernels that have no binary."""
    return {name.partition(":")[2] for name in kernel_names(tuned)} - {binary.name for binary in binaries}


def main(name: str, *call_names: str) -> int:
    card = CARDS[name]
    with compile_only(card.capability, once=call_names == ("each_kernel",)) as found:
        for call_name in call_names:
            getattr(calls, call_name)()
    binaries = list(found.values())
    faults = [f"{binary.name} {fault}" for binary in binaries for fault in faults_of(binary, card)]
    if "each_kernel" in call_names:
        faults += [f"no call reaches {kernel}" for kernel in sorted(unreached(binaries, name == "sm_90"))]
    shared = max(binary.metadata.shared for binary in binaries) / 1024
    print(f"{len(binaries)} binaries, up to {shared:.0f} of {card.shared_kib} KiB", *faults, sep="\n  ")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
