"""perftrack's own clones, which borrow the objects of the user's repository."""

import shutil
from pathlib import Path

from perftrack.errors import PerftrackError
from perftrack.project.git import Repository


class SubmoduleError(PerftrackError):
    """A commit names a submodule that cannot be had. Other commits may be sound."""


def check_out(source: Repository, tree: Path, revision: str) -> None:
    """Make `tree` a clone of `source` with exactly a commit's files, and those of its submodules."""
    commit = source.resolve(revision)
    source.fetch_files(commit)
    if (tree / ".git").is_dir():
        try:
            return _switch(source, tree, commit)
        except PerftrackError:
            pass  # a kill or a build may have broken the clone
    shutil.rmtree(tree, ignore_errors=True)
    _switch(source, tree, commit)


def share_history(source: Repository, tree: Path) -> Repository:
    """Make `tree` a clone that sees every commit of `source`. It gets no files.

    `git clone --shared` would not do: it copies a shallow repository, and fails if that is partial too.
    """
    tree, theirs = tree.absolute(), source.git_path("objects")
    is_new = not (tree / ".git").is_dir()
    # Named outright, or git would take a broken clone for a folder of the repository above it.
    clone = Repository(tree, is_root=True, GIT_DIR=str(tree / ".git"), GIT_WORK_TREE=str(tree))
    if is_new:
        hashes = source.run("rev-parse", "--show-object-format").strip()
        source.run("init", "--quiet", "--template=", f"--object-format={hashes}", str(tree))
        clone.run("config", "core.hooksPath", "/dev/null")  # a global hook may be the one that started us
        clone.run("remote", "add", "origin", str(source.root.absolute()))
    (tree / ".git/objects/info/alternates").write_bytes(bytes(theirs) + b"\n")
    (tree / ".git/shallow").unlink(missing_ok=True)
    if source.shallow:
        shutil.copyfile(source.git_path("shallow"), tree / ".git/shallow")
    if is_new:  # a build may ask for a tag or a branch
        refs = source.run(
            "for-each-ref", "--format=update %(refname) %(objectname)", "refs/tags", "refs/heads"
        )
        clone.run("update-ref", "--stdin", stdin=refs.replace(" refs/heads/", " refs/remotes/origin/"))
    return clone


def _switch(source: Repository, tree: Path, commit: str) -> None:
    clone = share_history(source, tree)
    for path in _submodules(clone):
        shutil.rmtree(tree / path, ignore_errors=True)
    clone.run("checkout", "--quiet", "--force", "--detach", "--no-recurse-submodules", commit)
    clone.run("clean", "--quiet", "-ffdx")
    for path, wanted in _submodules(clone).items():
        theirs = Repository(source.root / path, is_root=True)
        if (theirs.root / ".git").exists() and theirs.has(wanted):
            check_out(theirs, tree / path, wanted)
        else:
            _download_submodule(source, clone, path)


def _download_submodule(source: Repository, clone: Repository, path: str) -> None:
    try:
        # A relative URL starts from where the user's repository came from, not from where ours did.
        clone.run("-c", f"remote.origin.url={source.remote_url()}", "submodule", "init", "--", path)
        clone.run(
            "-c", "protocol.file.allow=always", "submodule", "update", "--init", "--recursive", "--", path
        )
    except PerftrackError as error:
        raise SubmoduleError(
            f"the submodule {path} cannot be fetched: {' '.join(str(error).split())}"
        ) from error


def _submodules(clone: Repository) -> dict[str, str]:
    """The commit of each, by its path."""
    entries = (entry.partition("\t") for entry in clone.run("ls-files", "--stage", "-z").split("\0"))
    return {path: fields.split()[1] for fields, _, path in entries if fields.startswith("160000")}
