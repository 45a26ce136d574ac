"""What git knows about the commits of a history."""

import datetime
from collections.abc import Iterable
from dataclasses import dataclass

from perftrack.errors import PerftrackError
from perftrack.project.git import Repository


@dataclass(frozen=True)
class Commit:
    hash: str
    subject: str
    author: str
    date: str
    position: int = 0
    """How many commits of its branch came before it, measured or not."""

    @property
    def short(self) -> str:
        return self.hash[:8]


class CommitLog:
    def __init__(self, repository: Repository, branches: Iterable[str]) -> None:
        self.repository = repository
        self.positions = {
            name: {commit: position for position, commit in enumerate(self._first_parents(name))}
            for name in branches
        }
        """By branch, then by hash, with the oldest commit first."""
        # HEAD counts for --all, so a detached checkout is known too.
        entries = self._log("--all", "-z", "--format=%H%n%an%n%aI%n%s").split("\0")
        self._reachable = dict(entry.split("\n", 1) for entry in entries if entry)

    def describe(self, commit: str, stored_date: int, position: int) -> Commit:
        if commit in self._reachable:
            author, date, subject = self._reachable[commit].split("\n", 2)
            return Commit(commit, subject, author, date[:16].replace("T", " "), position)
        # A rewritten commit stays in the repository until git prunes it.
        author, _, subject = self._log("-1", "--format=%an%n%s", "--end-of-options", commit, "--").partition(
            "\n"
        )
        stored = datetime.datetime.fromtimestamp(stored_date / 1000, datetime.UTC)
        return Commit(commit, subject, author, f"{stored:%Y-%m-%d %H:%M}", position)

    def locate(self, commit: str) -> str:
        """Says where a commit is, when it is on the first-parent line of no published branch."""
        if commit in self._reachable:
            if name := self.repository.ask("name-rev", "--name-only", "--no-undefined", commit):
                return f"reachable as {name}"
        elif self.repository.shallow:
            return "not in this shallow clone; run `git fetch --unshallow`"
        return "on no branch"

    def _first_parents(self, branch: str) -> list[str]:
        found = self.repository.ask(
            "rev-list", "--first-parent", "--reverse", self.repository.known_as(branch), "--"
        )
        if not found:
            raise PerftrackError(f"asv.conf.json names the branch '{branch}', which the repository lacks.")
        return found.split()

    def _log(self, *arguments: str) -> str:
        """Empty if git fails. Bytes that are not UTF-8 are replaced, so that the text can be published."""
        text = self.repository.ask("log", "--no-show-signature", *arguments) or ""
        return text.encode(errors="surrogateescape").decode(errors="replace")
