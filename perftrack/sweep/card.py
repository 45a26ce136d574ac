"""The Ray actor that owns one card.

It travels by value and brings the sweep's own perftrack, so a node needs none, and all use one timer.
"""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from perftrack.sweep.archive import unpack

# Ray ends an actor, and its children, without warning. This grandchild sees the pipe close.
_REMOVE_AT_END = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0") >/dev/null 2>&1 &'


class Card:
    def start(self, kit: bytes, settings: dict[str, Any], needs_gpu: bool) -> Any:
        folder = Path(tempfile.mkdtemp(prefix="perftrack-sweep-"))
        self._remover = subprocess.Popen(
            ["sh", "-c", _REMOVE_AT_END, folder], stdin=subprocess.PIPE, start_new_session=True
        )
        unpack(kit, folder)
        sys.path.insert(0, str(folder / "code"))
        importlib.invalidate_caches()
        node = importlib.import_module("perftrack.asv_plugin.sweep_node")
        self._runner = node.NodeRunner(folder / "project", settings)
        return self._runner.introduce(needs_gpu)

    def discover(self, snapshot: Any) -> Any:
        return self._runner.discover(snapshot)

    def measure(self, task: Any, snapshot: Any, suite: Any) -> Any:
        return self._runner.measure(task, snapshot, suite)
