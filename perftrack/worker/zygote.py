"""The process that workers are forked from.

It imports torch and Triton and then does nothing with them: CUDA and OpenMP do not survive a fork.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from perftrack.worker import logs
from perftrack.worker.lifetime import die_with_parent
from perftrack.worker.serve import serve


def main(descriptor: int, modules: list[str]) -> None:
    control = Connection(descriptor)
    _preload(modules)
    workers: dict[int, str] = {}  # each one's log
    try:
        while True:
            while workers and not control.poll(logs.CHECK_SECONDS):
                for pid in [pid for pid, log in workers.items() if logs.over_limit(log)]:
                    _signal(pid)
            command, argument = control.recv()
            if command == "fork":
                pid = _fork(control, recv_handle(control))
                workers[pid] = argument
                control.send(pid)
            else:
                workers.pop(argument, None)
                control.send(_kill(argument))
    except (EOFError, OSError):
        pass  # the parent has ended, perhaps by SIGKILL
    finally:
        for pid in workers:
            _kill(pid)
    os._exit(0)


def _preload(modules: list[str]) -> None:
    for module in modules:
        with contextlib.suppress(ImportError):  # a worker reports it, if it needs the module
            importlib.import_module(module)
    if "torch" in sys.modules and sys.modules["torch"].version.cuda:
        # Triton hashes its own library before its first launch, which takes about a second.
        with contextlib.suppress(ImportError, AttributeError):
            importlib.import_module("triton.runtime.cache").triton_key()
    gc.freeze()  # collections between series then skip torch's objects


def _fork(control: Connection, descriptor: int) -> int:
    if pid := os.fork():
        os.close(descriptor)
        return pid
    try:
        control.close()
        os.setsid()  # a process group of its own, so that compilers it starts die with it
        die_with_parent()
        os.set_inheritable(descriptor, False)
        os.register_at_fork(after_in_child=lambda: _close(descriptor))
        serve(Connection(descriptor))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _close(descriptor: int) -> None:
    """A worker's own forks must not hold its connection open, or its crash would go unseen."""
    with contextlib.suppress(OSError), socket.socket() as unconnected:
        os.dup2(unconnected.fileno(), descriptor, inheritable=False)


def _signal(pid: int) -> None:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def _kill(pid: int) -> int:
    _signal(pid)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
