"""A commit packed up for a machine that has no clone of the repository."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from perftrack.project.archive import pack
from perftrack.project.build import has_steps
from perftrack.project.git import Repository
from perftrack.project.layout import project_packages
from perftrack.project.project import Project


@dataclass(frozen=True)
class Snapshot:
    commit: str
    date: int
    packages: tuple[str, ...]
    archive: bytes
    git: bytes | None
    """A .git folder with this commit alone."""


def take_snapshot(project: Project, commit: str, date: int, tree: Path) -> Snapshot:
    """`tree` is a clone with the commit checked out. What asv generated is left out."""
    root, generated = project.repository.root, project.generated_dirs
    source = tree / (project.conf.repo_subdir or "")
    archive = pack({".": tree}, lambda name: name.name == ".git" or root / name in generated)
    git = _pack_head(tree) if has_steps(project.conf, source) else None  # a build may ask git for its version
    return Snapshot(commit, date, project_packages(project.conf, source, project.source_dir), archive, git)


def _pack_head(clone: Path) -> bytes:
    with tempfile.TemporaryDirectory() as target:
        Repository(clone).run("clone", "--quiet", "--depth=1", "--no-checkout", clone.as_uri(), target)
        Repository(Path(target)).run("read-tree", "HEAD")
        return pack({".git": Path(target, ".git")})
