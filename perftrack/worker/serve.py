"""A worker's loop: call each function that the parent names, and send back the outcome."""

import faulthandler
import os
import pkgutil
import sys
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from perftrack.errors import PerftrackError, WrongPackageError, summarize
from perftrack.worker import isolation


class StaleProcessError(PerftrackError):
    """An earlier call changed this process. This call has done nothing, and goes to a fresh process."""


@dataclass(frozen=True)
class Reply:
    value: Any = None
    error: str | None = None
    needs_restart: bool = False
    wrong_package: bool = False
    stale: bool = False


def serve(connection: Connection) -> None:
    log_path, folder, checkout, environment = connection.recv()
    os.chdir(folder)
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    faulthandler.enable()
    os.environ.update(environment)
    if checkout:
        isolation.activate(checkout)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        reply = _answer(function, arguments)
        sys.stdout.flush()
        sys.stderr.flush()
        connection.send(reply)


def _answer(function: str, arguments: dict[str, Any]) -> Reply:
    try:
        try:
            return Reply(pkgutil.resolve_name(function)(**arguments))
        finally:
            isolation.verify()
    except WrongPackageError as error:
        return Reply(error=str(error), needs_restart=True, wrong_package=True)
    except StaleProcessError as error:
        return Reply(error=str(error), needs_restart=True, stale=True)
    except (Exception, SystemExit) as error:
        if isinstance(error, PerftrackError):
            print(error, file=sys.stderr)
        else:
            traceback.print_exc()
        return Reply(error=summarize(error), needs_restart=corrupts_process(error))


def corrupts_process(error: BaseException) -> bool:
    """Whether memory ran out or CUDA failed. Either can change every later result."""
    text = f"{type(error).__name__} {error}"
    if any(sign in text for sign in ("MemoryError", "can't allocate memory", "CUDA error", "[CUDA]")):
        return True
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
