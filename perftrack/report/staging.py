"""Builds a site beside the published one, then swaps the files that publishing wrote, and no others."""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from perftrack.errors import PerftrackError
from perftrack.files import locked, write_atomic

MANIFEST = ".perftrack-files"
_HEADER = "format 1"
# What a publisher that left no manifest may have written, besides the files that are written again.
_UNLISTED = re.compile(
    r"data/[a-z0-9-]*-[0-9a-f]{6}/(timeline|commits\d+|[a-z0-9-]*-[0-9a-f]{6})\.js"
    r"|graphs/(summary|(.+/)?machine-[^/]+(/.+)?)/[^/]+\.json"
)


@contextlib.contextmanager
def staged(site: Path, keep: Iterable[Path]) -> Iterator[Path]:
    """An empty folder whose files go into `site` if the block succeeds. `keep` must not be in `site`."""
    site = site.resolve()
    _check_place(site, keep)
    draft = site.with_name(f".{site.name}.draft")
    try:
        with locked(site.parent):
            try:
                shutil.rmtree(draft, ignore_errors=True)  # after a publish that was killed
                draft.mkdir()
                yield draft
                _swap(draft, site)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise PerftrackError(f"Cannot publish to {site}: {error.strerror}{where}.") from error


def _swap(draft: Path, site: Path) -> None:
    new, present = _files(draft), _files(site)
    ours = present & _written_before(site, present, new)
    folders = {str(parent) for name in new for parent in Path(name).parents}
    taken = {name for name in new if (site / name).is_dir()} | (present - ours) & (new | folders)
    if taken:
        raise PerftrackError(
            f"Publishing would replace {site / min(taken)}, which it did not write. "
            "Move that away, or choose another folder."
        )
    _write_manifest(site, ours | new)  # first, so that after a kill every file of ours is listed
    for name in new:
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(site / name)
    for name in ours - new:
        (site / name).unlink()
        with contextlib.suppress(OSError):  # stops at the first folder that still holds something
            os.removedirs((site / name).parent)
    _write_manifest(site, new)


def _files(folder: Path) -> set[str]:
    """A link counts as a file, and is not followed."""
    found = set()
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != ".git"]
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        found |= {os.path.relpath(os.path.join(parent, name), folder) for name in files + links}
    return found


def _written_before(site: Path, present: set[str], new: set[str]) -> set[str]:
    if MANIFEST in present:
        lines = (site / MANIFEST).read_text(encoding="utf-8-sig").split("\n")
        if lines[0].startswith("format ") and lines[0] != _HEADER:
            raise PerftrackError(f"{site / MANIFEST} has {lines[0]}; upgrade perftrack.")
        return set(lines[1:])
    return new | set(filter(_UNLISTED.fullmatch, present)) if _is_report(site) else set()


def _write_manifest(site: Path, names: Collection[str]) -> None:
    write_atomic(site / MANIFEST, "\n".join([_HEADER, *sorted(names), ""]))


def _is_report(site: Path) -> bool:
    """Of perftrack or of asv."""
    return any((site / name).exists() for name in (MANIFEST, "data/catalog.js", "asv.js"))


def _check_place(site: Path, keep: Iterable[Path]) -> None:
    for path in keep:
        if path.resolve().is_relative_to(site):
            raise PerftrackError(f"Cannot publish to {site}, which holds {path.resolve()}. Choose another.")
    if site.exists() and not site.is_dir():
        raise PerftrackError(f"Cannot publish to {site}: it is not a folder.")
    is_site = _is_report(site) or any((site / name).exists() for name in (".git", "CNAME"))
    if site.exists() and not is_site and any(not path.name.startswith(".") for path in site.iterdir()):
        raise PerftrackError(f"Cannot publish to {site}, which holds files but no report. Choose another.")
