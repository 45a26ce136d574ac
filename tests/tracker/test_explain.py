from dataclasses import replace

from perftrack.judge.causes import kernel_changes, platform_changes
from perftrack.measure.records import Identity, Kernel

MATMUL = Kernel("matmul", 1, 1e-4, 128, 1024, (132, 1, 1), (256, 1, 1), 0, (("num_warps", 8),), "aa")


def test_resources_and_settings():
    after = replace(MATMUL, seconds=2e-4, registers=168, spills=24, settings=(("num_warps", 4),), binary="bb")
    assert kernel_changes([MATMUL], [after]) == [
        "matmul: registers 128 → 168, spills 0 → 24, num_warps 8 → 4, other machine code (100 µs → 200 µs)"
    ]


def test_launches():
    fill = Kernel("fill", 1, 2e-6)
    assert kernel_changes([MATMUL], [MATMUL, fill]) == ["one more launch", "new: fill (2 µs)"]
    assert kernel_changes([MATMUL, replace(fill, count=2)], [MATMUL]) == [
        "2 fewer launches",
        "gone: fill (2 µs)",
    ]


def test_time_alone_or_a_missing_trace_is_no_cause():
    assert kernel_changes([MATMUL], [replace(MATMUL, seconds=1.0)]) == []
    assert kernel_changes([], [MATMUL]) == []


def test_platform():
    before = Identity("gpu", "NVIDIA H100 80GB HBM3", "a", "580.1", "2.11", "3.6")
    assert platform_changes(before, replace(before, driver="590.2")) == ["driver 580.1 → 590.2"]
    assert replace(before, card="b", driver="590.2").machine == before.machine == "NVIDIA-H100-80GB-HBM3"
