"""The Ray actor that owns one card.

It is pickled by value and unpacks the sweep's own perftrack, so nodes need none, and all use the same timer.
"""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from perftrack.project.archive import unpack

# Ray kills an actor and its children without warning. This grandchild outlives them, sees its pipe close,
# and removes the folder.
_REMOVE_AT_END = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0") >/dev/null 2>&1 &'


class Card:
    def start(self, bundle: bytes, settings: dict[str, Any], needs_gpu: bool) -> Any:
        folder = Path(tempfile.mkdtemp(prefix="perftrack-sweep-"))
        self._remover = subprocess.Popen(
            ["sh", "-c", _REMOVE_AT_END, folder], stdin=subprocess.PIPE, start_new_session=True
        )
        unpack(bundle, folder)
        sys.path.insert(0, str(folder / "code"))
        importlib.invalidate_caches()
        node = importlib.import_module("perftrack.asv_plugin.snapshot_run")
        self._runner = node.SnapshotRunner(folder / "project", settings)
        return self._runner.describe_card(needs_gpu)

    def discover(self, snapshot: Any) -> Any:
        return self._runner.discover(snapshot)

    def measure(self, series: Any, snapshot: Any, suite: Any) -> Any:
        return self._runner.measure(series, snapshot, suite)
