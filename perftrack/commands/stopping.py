"""Ends a command that cannot go on with one message and exit status 2, once it has cleaned up."""

import contextlib
import errno
import os
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator

from perftrack.errors import PerftrackError, summarize

NOT_JUDGED = 2
_LEAST_FREE_BYTES = 2**20
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# The last is tempfile's, when it can write to none of its folders.
_FULL_DISK = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "No usable temporary directory")


def stop_on_signals() -> None:
    """Have SIGTERM and SIGHUP unwind the stack as Ctrl-C does. An ignored one, as under nohup, stays so."""

    def stop(number: int, frame: object) -> None:
        for other in _SIGNALS:
            signal.signal(other, lambda *_: None)  # a second signal would cut the cleanup short
        raise KeyboardInterrupt(signal.Signals(number).name)

    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        if isinstance(error, SystemExit) and error.code != signal.SIGTERM:  # Ray's handler exits with that
            raise
        with contextlib.suppress(OSError):  # the output may be on the full disk too
            if isinstance(error, BrokenPipeError):
                pass  # the reader, such as `head`, has had enough
            elif isinstance(error, PerftrackError | OSError | KeyboardInterrupt | SystemExit):
                print(f"perftrack: {one_line(error)}", file=sys.stderr)
            else:
                traceback.print_exc()
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # or Python would try again as it exits, and change the status
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(NOT_JUDGED)


def one_line(error: BaseException) -> str:
    """Why a command ended. Only a `PerftrackError` can take more lines, to quote a build."""
    if isinstance(error, KeyboardInterrupt | SystemExit):
        cause = "SIGTERM" if isinstance(error, SystemExit) else str(error) or "SIGINT"
        return " ".join([f"Stopped by {cause}.", *getattr(error, "__notes__", ())])
    if line := _full_disk_line(error):
        return f"The disk is full: {line}"
    return summarize(error)


def refuse_full_disk(error: BaseException) -> None:
    """Raises if a full disk caused this error, for which neither side of a comparison is to blame."""
    if line := _full_disk_line(error):
        raise PerftrackError(line) from error
    # git does not always say why it cannot write, and a worker may die before it can.
    if shutil.disk_usage(folder := tempfile.gettempdir()).free < _LEAST_FREE_BYTES:
        raise PerftrackError(f"{_FULL_DISK[0]} in {folder}") from error


def _full_disk_line(error: BaseException) -> str | None:
    lines = (line.strip() for line in str(error).splitlines() if any(sign in line for sign in _FULL_DISK))
    return next(lines, "")[:300] or None
