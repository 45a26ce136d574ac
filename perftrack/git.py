"""The few things that perftrack asks of git. None of them writes to the repository."""

import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path

from perftrack.errors import PerftrackError


class Repository:
    def __init__(self, path: Path) -> None:
        self.root = path
        self.root = Path(self.run("rev-parse", "--show-toplevel").rstrip("\n"))

    def run(self, *arguments: str) -> str:
        done = subprocess.run(
            ["git", *arguments], cwd=self.root, capture_output=True, text=True, errors="surrogateescape"
        )
        if done.returncode:
            raise PerftrackError(f"git {arguments[0]} failed in {self.root}: {done.stderr.strip()}")
        return done.stdout

    def resolve(self, revision: str) -> str:
        try:
            return self.run("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()
        except PerftrackError:
            raise PerftrackError(
                f"'{revision}' is not a commit of {self.root}.{self.shallow_hint()}"
            ) from None

    def merge_base(self, branch: str) -> str:
        # CI often checks out a pull request without a local copy of its target.
        known = self.run("for-each-ref", f"refs/heads/{branch}", f"refs/remotes/origin/{branch}")
        remote_only = known and f"refs/heads/{branch}\n" not in known
        tip = self.resolve(f"origin/{branch}" if remote_only else branch)
        try:
            return self.run("merge-base", "HEAD", tip).strip()
        except PerftrackError:
            raise PerftrackError(f"HEAD and {branch} share no commit.{self.shallow_hint()}") from None

    def shallow_hint(self) -> str:
        if self.run("rev-parse", "--is-shallow-repository").strip() != "true":
            return ""
        return " This clone is shallow: run `git fetch --unshallow`, or check out with `fetch-depth: 0`."

    def copy_working_tree(self, target: Path, leave_out: Collection[Path] = ()) -> None:
        """Tracked and untracked files as they are on disk, without ignored ones."""
        target.mkdir(parents=True, exist_ok=True)
        listing = self.run("ls-files", "-z", "--cached", "--others", "--exclude-standard")
        for name in set(listing.split("\0")) - {""}:
            source = self.root / name
            if any(source.is_relative_to(folder) for folder in leave_out):
                continue
            if source.is_symlink() or source.is_file():
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(source, target / name, follow_symlinks=False)
            elif (source / ".git").exists():
                Repository(source).copy_working_tree(target / name)
