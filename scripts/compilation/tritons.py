"""Other versions of Triton, each in a folder of its own beside the one that is installed."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from perfkernels._runtime.compat import TESTED_TRITONS

VERSIONS = [f"{major}.{minor}" for major, minor in TESTED_TRITONS]
ROOT = Path(__file__).parents[2]


def folder_of(version: str) -> Path:
    return ROOT / ".venv/tritons" / version


def install(version: str) -> None:
    """An interrupted download leaves no folder."""
    folder = folder_of(version)
    if folder.exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        target = Path(scratch, "packages")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        # pip unpacks in TMPDIR, and a move from another file system would copy a gigabyte.
        variables = os.environ | {"TMPDIR": scratch}
        subprocess.run([*pip, "--target", target, f"triton=={version}.*"], env=variables, check=True)
        target.rename(folder)


def search_path(version: str) -> str:
    """A PYTHONPATH that has this version first."""
    return os.pathsep.join((str(folder_of(version)), str(ROOT)))
