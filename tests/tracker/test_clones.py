"""Checkouts from hooks, of partial clones and with submodules, which leave the user's repository alone."""

import shlex
import shutil
import sys

import pytest

from perftrack.errors import PerftrackError
from perftrack.project.clone import SubmoduleError, check_out
from perftrack.project.git import Repository
from tests.tracker.toy import Repo, Toy

NUMBER_SUITE = """
import os
import toy

class Number:
    def track_number(self):
        assert not {"GIT_DIR", "GIT_INDEX_FILE", "GIT_AUTHOR_DATE"} & os.environ.keys()
        return toy.NUMBER
"""


def commit_number(repo, number):
    repo.write("toy/__init__.py", f"NUMBER = {number}")
    return repo.commit()


def number_in(tree):
    return (tree / "toy/__init__.py").read_text().removeprefix("NUMBER = ")


def clone(repo, *options):
    """`repo` becomes a clone of what it was."""
    repo.git("config", "uploadpack.allowFilter", "true")
    target = repo.home / "clone"
    repo.git("-c", "protocol.file.allow=always", "clone", *options, repo.path.as_uri(), str(target))
    repo.path = target
    return Repository(target)


def state(repo):
    return repo.git("for-each-ref"), [
        (repo.path / ".git" / name).read_bytes() for name in ("index", "HEAD", "config")
    ]


def test_the_gate_as_a_hook_leaves_the_commit_whole(tmp_path):
    toy = Toy(tmp_path, NUMBER_SUITE)
    commit_number(toy, 100)
    hook = toy.path / ".git/hooks/pre-commit"
    hook.write_text(f"#!/bin/sh\nexec {shlex.quote(sys.executable)} -m perftrack gate\n")
    hook.chmod(0o755)
    toy.write("toy/__init__.py", "NUMBER = 101")
    assert "Passed" in toy.git("commit", "--all", "--message=Change")
    assert toy.git("show", "HEAD:toy/__init__.py") == "NUMBER = 101" and toy.git("status", "--short") == ""


def test_in_a_commit_hook_the_copy_is_what_will_be_committed(toy, tmp_path, monkeypatch):
    toy.write("deleted", "")
    commit_number(toy, 1)
    toy.write("toy/__init__.py", "NUMBER = 2")
    toy.git("add", "toy")
    toy.write("toy/__init__.py", "NUMBER = 3")
    toy.write("untracked", "")
    (toy.path / "deleted").unlink()
    before = state(toy)
    for index, number in ((".git/index", "2"), (tmp_path / "another/.git/index", "3")):
        monkeypatch.setenv("GIT_INDEX_FILE", str(index))
        Repository(toy.path).copy_working_tree(tmp_path / number)
        assert number_in(tmp_path / number) == number and (tmp_path / number / "untracked").exists()
    assert (tmp_path / "2/deleted").exists() and not (tmp_path / "3/deleted").exists()
    assert state(toy) == before


def test_asv_run_in_a_hook_of_a_partial_clone_with_values_that_are_no_numbers(tmp_path):
    toy = Toy(tmp_path, NUMBER_SUITE, build_command=["git add --all"])
    commits = [commit_number(toy, number) for number in (1, [1, 2], "float('inf')", 4)]
    clone(toy, "--filter=blob:none")
    before, git = state(toy), toy.path / ".git"
    output = toy.asv("run", "main", status=2, GIT_DIR=str(git), GIT_INDEX_FILE=str(git / "index"))
    name = "suite.Number.track_number"
    assert [toy.values(commit)[name] for commit in commits] == [1, None, None, 4], output
    assert "returned [1, 2]" in toy.details(commits[1])["series"][name]["message"]
    assert state(toy) == before


@pytest.mark.parametrize("options", [["--filter=tree:0"], ["--filter=blob:none", "--depth=3"]])
def test_a_partial_clone_fetches_a_commit_or_says_that_it_cannot(toy, tmp_path, options):
    commits = [commit_number(toy, number) for number in range(4)]
    origin, source = toy.path, clone(toy, *options)
    check_out(source, tmp_path / "tree", commits[2])
    assert number_in(tmp_path / "tree") == "2"
    shutil.rmtree(origin)
    with pytest.raises(PerftrackError, match="This clone is partial"):
        check_out(source, tmp_path / "tree", commits[1])


@pytest.mark.parametrize("options", [[], ["--recurse-submodules"]], ids=["from its remote", "from the clone"])
def test_a_submodule_with_a_relative_url(toy, tmp_path, options):
    (tmp_path / "library").mkdir()
    library = Repo(tmp_path / "library")
    commit_number(library, 1)
    without = toy.commit()
    toy.git("-c", "protocol.file.allow=always", "submodule", "add", "../library/toy project", "lib")
    first = toy.commit()
    commit_number(library, 2)
    toy.git("-C", "lib", "pull")
    second = toy.commit()
    source, tree = clone(toy, *options), tmp_path / "tree"
    if options:
        shutil.rmtree(library.path)
    for commit, number in ((first, "1"), (second, "2"), (without, None), (first, "1")):
        check_out(source, tree, commit)
        assert (number_in(tree / "lib") if (tree / "lib").exists() else None) == number
    if not options:
        shutil.rmtree(library.path)
        with pytest.raises(SubmoduleError, match="the submodule lib"):
            check_out(source, tmp_path / "other", first)


def test_a_broken_checkout_inside_the_repository_is_made_anew_and_has_its_tags(toy):
    first = commit_number(toy, 1)
    toy.git("tag", "v1")
    commit_number(toy, 2)
    toy.write("unsaved", "")
    source, tree, before = Repository(toy.path), toy.path / ".asv/tree", state(toy)
    check_out(source, tree, first)
    (tree / ".git/HEAD").unlink()
    check_out(source, tree, "v1")
    assert number_in(tree) == "1" and Repository(tree).ask("describe", "--tags") == "v1"
    assert number_in(toy.path) == "2" and (toy.path / "unsaved").exists() and state(toy) == before


@pytest.mark.parametrize("behind", ["refs/heads/main", "refs/remotes/origin/main"])
def test_the_merge_base_is_the_nearer_of_the_local_and_the_remote_branch(toy, behind):
    old, new = toy.commit(), toy.commit("Another's change")
    source = clone(toy)
    toy.git("switch", "--create", "feature")
    toy.commit()
    toy.git("update-ref", behind, old)
    assert source.merge_base("main") == new
