"""Runs the kernels of every family under compute-sanitizer. It needs a GPU and the CUDA toolkit."""

import argparse
import os
import shutil
import subprocess
import sys

import torch

from scripts.compilation import calls

_TOOLS = ["memcheck", "racecheck"]


def launch_everything() -> None:
    torch.set_default_device("cuda")
    calls.each_kernel()
    calls.ragged_forms()
    torch.cuda.synchronize()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.sanitize", description=__doc__)
    parser.add_argument("--tool", nargs="+", default=_TOOLS, choices=_TOOLS)
    tools = parser.parse_args().tool
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    if not shutil.which("compute-sanitizer"):
        parser.error("compute-sanitizer is not on PATH. It comes with the CUDA toolkit.")
    program = [sys.executable, "-c", "from scripts.sanitize import launch_everything; launch_everything()"]
    # torch's allocator would hide an overrun inside one of its large blocks.
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    failed = []
    for tool in tools:
        # torch's own kernels are C++, so their names are mangled.
        options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name-exclude", "kns=_ZN"]
        options += ["--launch-timeout", "300"]  # importing torch can outlast the default
        if subprocess.run(["compute-sanitizer", *options, *program], env=variables).returncode:
            failed.append(tool)
    print(f"Failed: {', '.join(failed)}" if failed else f"No errors: {', '.join(tools)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
