"""Compiles the kernels that calls would launch, for a GPU that is not there.

`python -m tests.kernels.offline CAPABILITY` reads lines of "REPORT MODULE:FUNCTION". Each function makes
calls on CPU tensors, and is answered by one line of JSON with an item for every distinct binary.
"""

import functools
import gc
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

from scripts.compilation.check import has_unkept_barrier
from scripts.offline import compile_only
from tests.kernels.support import outside_the_interpreter

# Ada offers a program less shared memory than any other supported card.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


def binaries_of(function, capability):
    return _ask("binaries", function, capability)


def compiled_names(function, capability):
    """The kernel's name, for each binary that Triton would compile. It compiles none, which is quick."""
    return _ask("names", function, capability)


def _ask(report, function, capability):
    compiler = _compiler(capability)
    print(report, f"{function.__module__}:{function.__name__}", file=compiler.stdin, flush=True)
    answer = json.loads(compiler.stdout.readline())
    assert isinstance(answer, list), answer
    return answer


@functools.cache
def _compiler(capability):
    """One process for all tests, since starting it takes as long as several kernels do to compile."""
    return subprocess.Popen(
        [sys.executable, "-m", __name__, str(capability)],
        env=outside_the_interpreter(),
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def describe(binary):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "name": binary.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": binary.metadata.shared,
        "wide_stores": bool(re.search(r"st\.global\S*\.v4|cp\.async\.bulk", binary.asm["ptx"])),
        "wgmma": "wgmma" in binary.asm["ptx"],
        "unkept_barrier": has_unkept_barrier(binary.asm["ttgir"]),
    }


def _binaries(calls, capability):
    with compile_only(capability) as found:
        calls()
    return [describe(binary) for binary in found.values()]


def _names(calls, capability):
    from triton.runtime import JITFunction

    names = {}

    def note(kernel, key, *_):
        names[kernel.__name__, key] = kernel.__name__
        return mock.Mock()

    with compile_only(capability), mock.patch.object(JITFunction, "_do_compile", note):
        for kernel in gc.get_objects():
            if issubclass(type(kernel), JITFunction):
                kernel.device_caches.clear()  # or it would not ask for what an earlier test compiled
        calls()
    assert names
    return list(names.values())


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    for report, name in map(str.split, sys.stdin):
        try:
            make = {"binaries": _binaries, "names": _names}[report]
            answer = make(pkgutil.resolve_name(name), int(sys.argv[1]))
        except Exception:
            answer = traceback.format_exc()
        print(json.dumps(answer), file=answers, flush=True)
