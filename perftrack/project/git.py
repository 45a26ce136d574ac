"""All that perftrack asks of git. Nothing here writes to the user's repository."""

import datetime
import shutil
import subprocess
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from perftrack.errors import PerftrackError

DEEPEN = "run `git fetch --unshallow`, or check out with `fetch-depth: 0`"
SHALLOW_WARNING = f"This clone is shallow, so older commits are left out. To get them, {DEEPEN}."


class Repository:
    def __init__(self, path: Path, is_root: bool = False) -> None:
        """`path` is any folder in the working tree. A bare repository has none, and needs `is_root`."""
        self.root = path
        if not is_root:
            self.root = Path(self.run("rev-parse", "--show-toplevel").rstrip("\n"))

    def run(self, *arguments: str) -> str:
        try:
            done = subprocess.run(
                ["git", *arguments], cwd=self.root, capture_output=True, text=True, errors="surrogateescape"
            )
        except OSError as error:
            raise PerftrackError(f"Cannot run git in {self.root}: {error}") from error
        if done.returncode:
            raise PerftrackError(f"git {arguments[0]} failed in {self.root}: {done.stderr.strip()}")
        return done.stdout

    def ask(self, *arguments: str) -> str | None:
        """git's output, or None if it fails."""
        try:
            return self.run(*arguments).strip()
        except PerftrackError:
            return None

    def resolve(self, revision: str) -> str:
        try:
            return self.run("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()
        except PerftrackError:
            raise PerftrackError(
                f"'{revision}' is not a commit of {self.root}.{self.shallow_hint()}"
            ) from None

    def has(self, revision: str) -> bool:
        return self.ask("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}") is not None

    def known_as(self, branch: str) -> str:
        """The branch's name in this clone. CI often has a pull request's target only as the remote's."""
        return f"origin/{branch}" if not self.has(branch) and self.has(f"origin/{branch}") else branch

    def current_branch(self) -> str | None:
        return self.ask("symbolic-ref", "--short", "HEAD")

    def default_branch(self) -> str | None:
        """The remote's default branch, or else one with a usual name, or else the only one."""
        remote = (self.ask("symbolic-ref", "refs/remotes/origin/HEAD") or "").split("/", 3)[-1]
        names = set(self.run("for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads").split())
        names |= set(self.run("for-each-ref", "--format=%(refname:lstrip=3)", "refs/remotes/origin").split())
        names.discard("HEAD")
        usual = (remote, self.ask("config", "init.defaultBranch"), "main", "master", "trunk", "develop")
        only = min(names) if len(names) == 1 else None
        return next((name for name in usual if name in names), only)

    def ignores(self, path: Path) -> bool:
        return self.ask("check-ignore", "--", str(path)) is not None

    def merge_base(self, branch: str) -> str:
        tip = self.resolve(self.known_as(branch))
        try:
            return self.run("merge-base", "HEAD", tip).strip()
        except PerftrackError:
            raise PerftrackError(f"HEAD and {branch} share no commit.{self.shallow_hint()}") from None

    @property
    def shallow(self) -> bool:
        return self.ask("rev-parse", "--is-shallow-repository") == "true"

    def shallow_hint(self) -> str:
        return f" This clone is shallow: {DEEPEN}." if self.shallow else ""

    def share_history(self, target: Path) -> None:
        """Make `target` a clone that sees every commit of this one. It gets no files."""
        if not (target / ".git").is_dir():
            self.run("clone", "--quiet", "--shared", "--no-checkout", ".", str(target.absolute()))
        if self.shallow:  # git then ignores --shared, and copies the local branches alone
            own = self.root / self.run("rev-parse", "--git-common-dir").rstrip("\n")
            (target / ".git/objects/info/alternates").write_text(f"{own / 'objects'}\n")
            shutil.copyfile(own / "shallow", target / ".git/shallow")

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


def local_repository(path: Path) -> Repository | None:
    """None for a URL, a bare repository or another kind of version control."""
    return Repository(path) if (path / ".git").exists() else None
