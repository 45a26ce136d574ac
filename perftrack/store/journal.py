"""Remembers how far a command got, so that the same command resumes after a kill."""

import contextlib
import hashlib
import json
from pathlib import Path

from filelock import FileLock, Timeout

from perftrack.errors import PerftrackError


class Journal:
    """The series that one command has saved. It exists only while that command has not ended."""

    def __init__(self, folder: Path, command: object) -> None:
        key = hashlib.sha256(repr(command).encode()).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        self._path: Path | None = folder / f"{key}.jsonl"
        self._lock = FileLock(folder / f"{key}.lock")
        self.saved: set[tuple[str, str]] = set()
        """(result file name, series) pairs from earlier attempts."""
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            self._path = None  # another run of the same command is still using the journal
            return
        with contextlib.suppress(FileNotFoundError):
            for line in self._path.read_text(encoding="utf-8").splitlines():
                with contextlib.suppress(ValueError):  # a line cut short by the kill
                    file_name, series = json.loads(line)
                    self.saved.add((file_name, series))

    def add(self, file_name: str, series: str) -> None:
        if self._path is None:
            return
        try:
            with self._path.open("a", encoding="utf-8") as stream:
                stream.write("\n" + json.dumps([file_name, series]))
        except OSError as error:
            raise PerftrackError(f"Cannot write {self._path}: {error.strerror}.") from error

    def finish(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)
            self._lock.release()
