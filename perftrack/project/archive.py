"""Folders as bytes, for machines that share no disk.

A sweep pickles this module by value for nodes that have no perftrack, so it must import none of perftrack.
"""

import io
import tarfile
from collections.abc import Callable, Mapping
from pathlib import Path


def pack(sources: Mapping[str, Path], leave_out: Callable[[Path], bool] = lambda _: False) -> bytes:
    """`sources` are keyed by their names in the archive, and `leave_out` is asked about those names."""

    def keep(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        name = Path(member.name)
        return None if name.name == "__pycache__" or leave_out(name) else member

    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz", compresslevel=1) as archive:
        for name, source in sources.items():
            archive.add(source, name, filter=keep)
    return stream.getvalue()


def unpack(content: bytes, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)  # from Python 3.11.4
        archive.extractall(target)
