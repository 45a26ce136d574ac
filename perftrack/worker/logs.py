"""Limits on what a benchmark may print."""

import os
import signal
import sys
import tempfile
import time
from typing import IO

from perftrack.worker.lifetime import die_with_parent

MOST_BYTES = 16 * 2**20
TOO_MUCH = f"printed more than the limit of {MOST_BYTES >> 20} MiB"
CHECK_SECONDS = 0.02
_KEPT_BYTES = 32 * 2**10


def over_limit(log: int | str) -> bool:
    try:
        return os.stat(log).st_size > MOST_BYTES
    except OSError:
        return False


def excerpt(log: IO[bytes]) -> str:
    """All of a short log, or the start and the end of a long one."""
    size = os.fstat(log.fileno()).st_size
    if size <= 2 * _KEPT_BYTES:
        return os.pread(log.fileno(), size, 0).decode(errors="replace")
    start, end = (os.pread(log.fileno(), _KEPT_BYTES, at) for at in (0, size - _KEPT_BYTES))
    return (start + b"\n[%d bytes left out]\n" % (size - 2 * _KEPT_BYTES) + end).decode(errors="replace")


def continue_with_limit() -> None:
    """Return in a fork. This process stays behind to enforce the limit, and exits as the fork does."""
    sys.stdout.flush()
    sys.stderr.flush()
    with tempfile.TemporaryFile(prefix="perftrack-") as log:
        if not (pid := os.fork()):
            die_with_parent()
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
            return
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            if over_limit(log.fileno()):
                os.kill(pid, signal.SIGKILL)
            time.sleep(CHECK_SECONDS)
        status, text = os.waitstatus_to_exitcode(ended[1]), excerpt(log)
        if over_limit(log.fileno()):
            status, text = 1, f"{text}\n{TOO_MUCH}\n"
    with open(1, "wb", closefd=False) as output:
        output.write(text.encode())
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
