"""Runs at the start of every Python process in a perftrack environment, from its .pth file."""

import atexit
import json
import os
import sys
from pathlib import Path

from perftrack.errors import WrongPackageError
from perftrack.worker import isolation
from perftrack.worker.lifetime import die_with_asv

CHECKOUT_FILE = "perftrack-checkout.json"
WRONG_PACKAGE_STATUS = 86


def start() -> None:
    die_with_asv()
    path = Path(sys.prefix, CHECKOUT_FILE)
    if path.exists():  # absent while a commit is being built
        roots, packages = json.loads(path.read_text())
        isolation.activate(isolation.Checkout(tuple(roots), tuple(packages)))
        atexit.register(_verify)
    if Path(*sys.orig_argv[1:2]).match("asv/benchmark.py"):
        # Imported here: a build's processes should not pay for asv_runner.
        from perftrack.asv_plugin.plain_types import adapt_asv_runner

        adapt_asv_runner()


def _verify() -> None:
    try:
        isolation.verify()
    except WrongPackageError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(WRONG_PACKAGE_STATUS)
