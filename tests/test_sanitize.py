"""Which of racecheck's reports fail `python -m scripts.sanitize`."""

from pathlib import Path

import pytest

import perfkernels
from scripts.sanitize import races_in

FILE, KERNEL = "_kernels_gradient_hopper.py", "long_attention_backward"
LINES = (Path(perfkernels.__file__).parent / "ragged_attention" / FILE).read_text().splitlines()


def access(kind, text):
    line = next(number for number, line in enumerate(LINES, 1) if text in line)
    return f"{kind} access at {KERNEL}+0x120 in {FILE}:{line}"


WRITE, READ = access("Write", "copy_to_shared(lse_stages"), access("Read", "products += ")
RING_READ, TRITONS_READ = access("Read", "lse = lse_stages"), access("Read", f"def {KERNEL}(")


@pytest.mark.parametrize(
    ("accesses", "is_race"),
    [
        ((WRITE, RING_READ), False),
        ((TRITONS_READ, WRITE, WRITE), False),
        ((WRITE, READ), True),
        ((WRITE, RING_READ, READ), True),
        ((WRITE, WRITE), True),
        ((WRITE, f"Read access at {KERNEL}+0x120"), True),
    ],
)
def test_only_pairs_with_a_read_that_is_known_to_be_ordered_pass(accesses, is_race):
    first, *others = accesses
    lines = [
        f"Error: Race reported between {first}",
        *(f"    and {other} [8 hazards]" for other in others),
        "",
    ]
    assert len(races_in("".join(f"========= {line}\n" for line in lines) * 2)) == 2 * is_race
