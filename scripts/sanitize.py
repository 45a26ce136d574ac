"""Runs the kernels of every family under compute-sanitizer. It needs a GPU and the CUDA toolkit."""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import perfkernels
from scripts.compilation import calls

_TOOLS = ["memcheck", "racecheck"]
# racecheck reports these reads although barriers order them. CONTRIBUTING.md says why.
_READ_FROM_A_RING = re.compile(r"\b(cells|lse_stages|delta_stages)\.index\(.*\)\.load\(")
_ACCESS = re.compile(r"(Read|Write) access at (\w+)\S*(?: in (\S+):(\d+))?")


def launch_everything() -> None:
    torch.set_default_device("cuda")
    calls.each_kernel()
    calls.ragged_forms()
    torch.cuda.synchronize()


def races_in(log: str) -> list[str]:
    """The reports of racecheck that hold a pair of accesses with no ordered read among them."""
    found = []
    for report in re.findall(r"Race reported between.*(?:\n=+ +and .*)*", log):
        first, *others = (_is_ordered_read(*access) for access in _ACCESS.findall(report))
        if not (first or (others and all(others))):
            found.append(report)
    return found


def _is_ordered_read(kind: str, kernel: str, file: str, line: str) -> bool:
    if kind != "Read" or not file:
        return False
    for path in Path(perfkernels.__file__).parent.rglob(Path(file).name):
        text = "".join(path.read_text().splitlines()[int(line) - 1 : int(line)])
        # The code that Triton adds for `warp_specialize` has the kernel's first line.
        if text == f"def {kernel}(" or _READ_FROM_A_RING.search(text):
            return True
    return False


def passes(tool: str) -> bool:
    program = [sys.executable, "-c", "from scripts.sanitize import launch_everything; launch_everything()"]
    # torch's own kernels are C++, so their names are mangled.
    options = ["--kernel-name-exclude", "kns=_ZN", "--kernel-name-exclude", "kns=cudnn"]
    options += ["--launch-timeout", "300", "--print-limit", "0"]  # importing torch can outlast the default
    # torch's allocator would hide an overrun inside one of its large blocks.
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = ["compute-sanitizer", "--tool", tool, *options, *program]
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True)
    if tool == "racecheck" and not done.returncode and "RACECHECK SUMMARY" in done.stdout:
        races, reports = races_in(done.stdout), done.stdout.count("Race reported between")
        print(*races, f"racecheck: {len(races)} races, and {reports - len(races)} known reports", sep="\n")
        return not races
    print(done.stdout)
    return not done.returncode and "ERROR SUMMARY: 0 errors" in done.stdout


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.sanitize", description=__doc__)
    parser.add_argument("--tool", nargs="+", default=_TOOLS, choices=_TOOLS)
    tools = parser.parse_args().tool
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    if not shutil.which("compute-sanitizer"):
        parser.error("compute-sanitizer is not on PATH. It comes with the CUDA toolkit.")
    failed = [tool for tool in tools if not passes(tool)]
    print(f"Failed: {', '.join(failed)}" if failed else f"Passed: {', '.join(tools)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
