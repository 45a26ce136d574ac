"""One made-up history that has everything the pages show, under names that look like markup and formulas."""

import math

from tests.report.made_up import MadeUp, Measured, kernel

SUBJECT = '=1+1 <img src=x onerror="document.title=1"></script> *bold* | [a](b) &amp; ü'
CARD = "@H <b>100</b> & 'co'"
OTHER_CARD = "A100"
SHAPE = "-n=<i>8</i> 'a|b' #&"
TIME, PEAK, ERROR = "suite.Add.time_forward", "suite.Add.peakmem_forward", "suite.Add.track_error"
MATMUL, FLAKY, UNUSED = "suite.Matmul.time_forward", "suite.time_flaky", "suite.time_unused"
SUITE = {
    TIME: [SHAPE, "n=2"],
    PEAK: [SHAPE, "n=2"],
    ERROR: [SHAPE, "n=2"],
    MATMUL: ["n=2"],
    FLAKY: [],
    UNUSED: [],
}

# Commits, by number. Nothing was measured at those of GAP, and the series slowed down within it.
GAP, SLOW, NEW_TRITON, DAMAGED, LAST, STRAY = (5, 6), 7, 11, 14, 15, 16


def build_showcase(folder):
    subjects = [SUBJECT if n == SLOW else f"Commit {n}" for n in range(STRAY + 1)]
    project = MadeUp(folder, subjects, SUITE)
    for n in range(STRAY + 1):
        if n not in GAP:
            triton = "3.7" if n >= NEW_TRITON else "3.6"
            path = project.record(n, _series(n), CARD, run=triton, triton=triton)
            if n == DAMAGED:
                path.write_text(path.read_text()[:100])
    project.record(LAST, {(TIME, "n=2"): Measured(80e-6)}, OTHER_CARD, run=None)
    project.git("update-ref", "refs/heads/main", project.commits[LAST])
    project.output = project.publish()
    return project


def _series(n):
    def timing(seconds, bytes_moved, registers=32, flops=1e6, **details):
        peers = {"eager": 60e-6, "<u>compiled</u>": 25e-6}
        details |= {
            "flops": flops,
            "bytes_moved": bytes_moved,
            "peers": peers,
            "kernels": [kernel(registers)],
        }
        return Measured(seconds, details, [seconds * 0.99, seconds, seconds * 1.01])

    series = {
        (TIME, SHAPE): timing(12.5e-6, 2e7, registers=168) if n >= SLOW else timing(10e-6, 2e7),
        (TIME, "n=2"): timing(40e-6 if n >= 3 else 80e-6, 4e7),
        (PEAK, SHAPE): Measured(2**20),
        (PEAK, "n=2"): Measured(3 * 2**20),
        (ERROR, SHAPE): Measured(0.00125),
        (ERROR, "n=2"): Measured(0.0),
        (MATMUL, "n=2"): timing(50e-6 if n >= NEW_TRITON else 40e-6, 1e6, flops=3e10, matmul_dtype="int8"),
        (FLAKY, ""): Measured(1e-3),
    }
    special = {
        0: Measured(math.nan, {"message": "this commit has no kernel"}),
        2: Measured(math.nan, None),
        LAST: Measured(None, {"message": "RuntimeError: <out> of memory"}),
    }
    if n in special:
        series[FLAKY, ""] = special[n]
    return series
