"""What git knows about the measured commits."""

import dataclasses
import datetime
from collections.abc import Collection
from typing import Any

from asv import util

from perftrack.errors import PerftrackError
from perftrack.report.model import Commit


class CommitLog:
    def __init__(self, repo: Any, branches: list[str | None], measured: Collection[str]) -> None:
        self._repo = repo
        self.positions = {
            name: {commit: position for position, commit in enumerate(self._first_parents(name))}
            for name in map(repo.get_branch_name, branches)
        }
        """By branch, then by hash."""
        self._reachable = {}
        # HEAD counts for --all, so a detached checkout is known too.
        listing = self._git("log", "--all", "-z", "--no-show-signature", "--format=%H%n%an%n%aI%n%s")
        for entry in filter(None, listing.split("\0")):
            commit, author, date, subject = entry.split("\n", 3)
            if commit in measured:
                self._reachable[commit] = Commit(commit, subject, author, date[:16].replace("T", " "))

    def describe(self, commit: str, stored_date: int, position: int) -> Commit:
        if commit in self._reachable:
            return dataclasses.replace(self._reachable[commit], position=position)
        # A rewritten commit stays in the repository until git prunes it.
        found = self._git("log", "-1", "--format=%an%n%s", "--end-of-options", commit, "--", check=False)
        author, _, subject = found.removesuffix("\n").partition("\n")
        date = datetime.datetime.fromtimestamp(stored_date / 1000, datetime.UTC)
        return Commit(commit, subject, author, f"{date:%Y-%m-%d %H:%M}", position)

    def whereabouts(self, commit: str) -> str:
        """Of a commit that is on the first-parent line of no published branch."""
        if commit in self._reachable:
            name = self._git("name-rev", "--name-only", "--no-undefined", commit, check=False).strip()
            if name:
                return f"reachable as {name}"
        elif self._git("rev-parse", "--is-shallow-repository").strip() == "true":
            return "not in this shallow clone; run `git fetch --unshallow`"
        return "on no branch"

    def _first_parents(self, branch: str) -> list[str]:
        # CI often checks out one commit, and has the branch only as the remote's.
        for name in (branch, f"origin/{branch}"):
            if found := self._git("rev-list", "--first-parent", "--reverse", name, "--", check=False):
                return found.split()
        raise PerftrackError(f"asv.conf.json names the branch '{branch}', which the repository lacks.")

    def _git(self, *arguments: str, check: bool = True) -> str:
        # Through asv, which also keeps the mirror of a remote repository.
        try:
            return str(self._repo._run_git(list(arguments), dots=False, display_error=False))
        except util.ProcessError as error:
            if check:
                raise PerftrackError(f"git {arguments[0]} failed: {error.stderr.strip()}") from error
            return ""
