"""Compiles the kernels that calls would launch, for a GPU that is not there.

Run as `python -m tests.kernels.offline MODULE:FUNCTION CAPABILITY`. The function makes the calls, on CPU
tensors. One line of JSON lists every distinct binary.
"""

import json
import pkgutil
import re
import subprocess
import sys
import tempfile

from scripts.offline import compile_only
from tests.kernels.support import run_python

# Ada offers a program less shared memory than any other supported card.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


def binaries_of(function, capability):
    name = f"{function.__module__}:{function.__name__}"
    return json.loads(run_python("-m", "tests.kernels.offline", name, str(capability)).splitlines()[-1])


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
    }


if __name__ == "__main__":
    with compile_only(int(sys.argv[2])) as found:
        pkgutil.resolve_name(sys.argv[1])()
    print(json.dumps([describe(binary) for binary in found.values()]))
