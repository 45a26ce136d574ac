"""Atomic writes, folder locks, and reading the files that people write by hand."""

import codecs
import contextlib
import fcntl
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from perftrack.errors import PerftrackError


def write_atomic(path: Path, content: str | bytes) -> None:
    raw = content.encode(errors="replace") if isinstance(content, str) else content
    # asv reads every *.json in a results folder, so the draft has another suffix.
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):
            path.write_bytes(raw)  # a link or a pipe, such as /dev/stdout, must stay what it is
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as stream:
            stream.write(raw)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    except OSError as error:
        raise PerftrackError(f"Cannot write {path}: {error.strerror}. The file is as it was.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder for a read-modify-write. Locking the folder itself leaves no file to commit."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def read_text(path: Path, label: str) -> str:
    """The text without a byte-order mark and with plain line ends. Errors call the file `label`."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise PerftrackError(f"Cannot read {label}: {error.strerror}.") from error
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise PerftrackError(f"{label}, line {line}: not UTF-8. Save the file as UTF-8.") from error
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if conflict := conflict_line(text):
        raise PerftrackError(f"{label}, line {conflict}: a merge conflict. Resolve it first.")
    return text


def conflict_line(text: str) -> int | None:
    """The line at which git marked a merge conflict, if it did."""
    found = re.search(r"^<{7}(?: |\r?$)", text, re.MULTILINE)
    return text.count("\n", 0, found.start()) + 1 if found else None
