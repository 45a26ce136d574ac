"""Ties a process's life to its parent's."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1
PARENT_VARIABLE = "PERFTRACK_PARENT"


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def die_with_asv() -> None:
    """Applies only to a process that asv started directly, and not to that process's children."""
    if os.environ.get(PARENT_VARIABLE) == str(os.getppid()):
        die_with_parent()
