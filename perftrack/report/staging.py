"""Replaces a published site only once its successor is complete."""

import contextlib
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from perftrack.errors import PerftrackError
from perftrack.files import locked


@contextlib.contextmanager
def staged(site: Path, keep: Iterable[Path]) -> Iterator[Path]:
    """An empty folder that takes the place of `site` if the block succeeds. `keep` must not be in `site`."""
    site = site.resolve()
    _check_replaceable(site, keep)
    draft, retired = (site.with_name(f".{site.name}.{suffix}") for suffix in ("draft", "old"))
    try:
        with locked(site.parent):
            try:
                _tidy(site, draft, retired)  # after a publish that was killed
                draft.mkdir()
                yield draft
                if site.exists():
                    site.rename(retired)
                draft.rename(site)
            finally:
                _tidy(site, draft, retired)
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise PerftrackError(
            f"Cannot publish to {site}: {error.strerror}{where}. It is as it was."
        ) from error


def _tidy(site: Path, draft: Path, retired: Path) -> None:
    if retired.exists() and not site.exists():
        retired.rename(site)
    for folder in (draft, retired):
        shutil.rmtree(folder, ignore_errors=True)


def _check_replaceable(site: Path, keep: Iterable[Path]) -> None:
    for path in keep:
        if path.resolve().is_relative_to(site):
            raise PerftrackError(f"Publishing replaces {site}, which holds {path.resolve()}. Choose another.")
    if site.exists() and not site.is_dir():
        raise PerftrackError(f"Cannot publish to {site}: it is not a folder.")
    is_report = any((site / name).exists() for name in ("index.json", "data/catalog.js"))
    if site.exists() and not is_report and any(not path.name.startswith(".") for path in site.iterdir()):
        raise PerftrackError(f"Publishing replaces {site}, which holds files but no report. Choose another.")
