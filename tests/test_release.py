"""What users of the last release rely on still holds. The release is read from git history."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.describe_release import REQUIRED

RELEASE = "d8ceeaa6d6c098dd80c930a1a4a790adeef633bb"
ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.xdist_group("release")


def run(*command, cwd=ROOT):
    """On the CPU's reference path, with the working tree's packages unless the command chooses others."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "TYPER_USE_RICH": "0"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def extract(folder, *paths):
    archive = subprocess.check_output(["git", "archive", RELEASE, *paths], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def describe(tree, output, *release_output):
    run(
        sys.executable,
        Path(__file__).with_name("describe_release.py"),
        tree,
        output,
        *release_output,
        cwd=tree,
    )
    return torch.load(output, weights_only=False)


def described(value):
    """A part of a description is a traceback where it could not be made."""
    assert not isinstance(value, str), value
    return value


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    if subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"the release {RELEASE[:8]} is not in this copy's git history")
    folder = tmp_path_factory.mktemp("release").resolve()
    extract(folder)
    return folder


@pytest.fixture(scope="module")
def both(release):
    """Gives one part of the release's description, and the same part of the working tree's."""
    old = describe(release, release / "old.pt")
    new = describe(ROOT.resolve(), release / "new.pt", release / "old.pt")

    def part(name):
        assert described(old[name])
        return old[name], described(new[name])

    return part


@pytest.fixture(scope="module")
def project(release, tmp_path_factory):
    """The release's history, settings and results. Without its code, commands run the working tree's."""
    folder = tmp_path_factory.mktemp("project")
    run("git", "init", "--initial-branch=main", folder)
    objects = run("git", "rev-parse", "--path-format=absolute", "--git-path", "objects")
    (folder / ".git/objects/info/alternates").write_text(objects)
    run("git", "update-ref", "refs/heads/main", RELEASE, cwd=folder)
    extract(folder, "asv.conf.json", "results")
    return folder


def accepts_old_calls(old, new):
    """A parameter is (name, kind, default). Only keyword-only ones may move, and new ones are optional."""
    ordered = [parameter for parameter in old if parameter[1] not in ("KEYWORD_ONLY", "VAR_KEYWORD")]
    added = [parameter for parameter in new if parameter not in old]
    optional = all(default != REQUIRED or kind.startswith("VAR_") for _, kind, default in added)
    return new[: len(ordered)] == ordered and set(old) <= set(new) and optional


A, B, NEW = ("a", "POSITIONAL_OR_KEYWORD", REQUIRED), ("b", "POSITIONAL_OR_KEYWORD", "1"), "new"


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        ([A, B, (NEW, "KEYWORD_ONLY", "None")], True),
        ([A, B, (NEW, "POSITIONAL_OR_KEYWORD", "None")], True),
        ([A, B, (NEW, "KEYWORD_ONLY", REQUIRED)], False),
        ([A, (NEW, "POSITIONAL_OR_KEYWORD", "None"), B], False),
        ([A, (NEW, "POSITIONAL_OR_KEYWORD", "1")], False),
        ([A, ("b", "KEYWORD_ONLY", "1")], False),
        ([A, ("b", "POSITIONAL_OR_KEYWORD", "2")], False),
        ([A], False),
    ],
)
def test_which_changes_to_a_signature_are_allowed(new, accepted):
    assert accepts_old_calls([A, B], new) == accepted


def test_public_names_stay(both):
    old, new = both("exports")
    for module, names in old.items():
        assert set(names) <= set(new[module]), module


def test_old_calls_keep_working(both):
    old, new = both("signatures")
    for name, parameters in old.items():
        assert name in new and accepts_old_calls(parameters, new[name]), name


def test_operators_keep_their_names_and_schemas(both):
    old, new = both("operators")
    assert old.keys() <= new.keys()
    for name, schema in old.items():
        assert accepts_old_calls(schema["arguments"], new[name]["arguments"]), name
        assert schema["results"] == new[name]["results"], name
        assert set(schema["mutates"]) <= set(new[name]["mutates"]), name


def test_commands_keep_their_flags_and_arguments(both):
    old, new = both("commands")
    assert old.keys() <= new.keys()
    assert old["gate"]["flags"]["-b"] and old["gate"]["optional"] == [True, True], "--help was misread"
    for name, command in old.items():
        assert command["flags"].items() <= new[name]["flags"].items(), name
        count, optional = len(command["optional"]), new[name]["optional"]
        assert optional[:count] == command["optional"] and all(optional[count:]), name


def test_series_keep_their_names_and_versions(both):
    old, new = both("benchmarks")
    assert old.keys() <= new.keys()
    for name, benchmark in old.items():
        assert set(benchmark["shapes"]) <= set(new[name]["shapes"]), name
        assert benchmark | {"shapes": None} == new[name] | {"shapes": None}, name


def test_every_module_class_has_a_model_to_test(both):
    assert set(both("exports")[0]["perfkernels.nn"]) <= both("models")[0].keys()


def test_state_dicts_keep_their_keys(both):
    old, new = both("models")
    for name, model in old.items():
        assert described(new[name]["keys"]) == list(model["state"]), name


@pytest.mark.parametrize("how", ["unpickled", "rebuilt"])
def test_saved_models_load_and_give_the_same_outputs_and_gradients(both, how):
    old, new = both("models")
    torch.testing.assert_close(
        {name: described(new[name][how]) for name in old}, {name: old[name]["behaviour"] for name in old}
    )


def test_the_plugin_keeps_its_path_and_the_results_their_place(release):
    old, new = (json.loads((tree / "asv.conf.json").read_text()) for tree in (release, ROOT))
    for key in ("plugins", "environment_type", "benchmark_dir", "results_dir"):
        assert old[key] == new[key], key


def contents(folder, pattern="*"):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


def table(path):
    with path.open(newline="") as stream:
        return list(csv.DictReader(stream))


def test_the_stored_results_publish_whole(release, project):
    """The release holds the report that it made from the same results."""
    output = run(sys.executable, "-m", "asv", "publish", cwd=project)
    assert "damaged" not in output
    assert contents(project / "results") == contents(release / "results")
    old, new = release / "html", project / "html"

    # asv's graphs have every value of every commit.
    graphs = contents(new / "graphs", "*.json")
    histories = {p: text for p, text in contents(old / "graphs").items() if "summary" not in str(p)}
    assert histories
    for path, text in histories.items():
        assert json.loads(graphs[path]) == json.loads(text), path

    # The peers and the roofline come from the side files.
    rows = table(old / "current.csv")
    found = {tuple(row[column] for column in rows[0]) for row in table(new / "current.csv")}
    assert found == {tuple(row.values()) for row in rows}
    before, after = (table(site / "changes.csv")[0] for site in (old, new))
    assert list(after)[: len(before)] == list(before) and after["format"] == before["format"]


@pytest.mark.parametrize(
    "arguments",
    [
        ("--machine=NVIDIA-H100-80GB-HBM3", "93aeb208", "4481da0f"),
        ("--machine=NVIDIA-H200", "93aeb208", "8b1761c5"),
    ],
    ids=["H100", "H200"],
)
def test_the_stored_results_can_be_compared_and_explained(project, arguments):
    series = "modulate.Modulate.time_step(batch=32 tokens=1024 dim=2048)"
    assert series in run(sys.executable, "-m", "asv", "compare", *arguments, cwd=project)
    explanation = run(sys.executable, "-m", "perftrack", "explain", *arguments, cwd=project)
    assert "modulate.Modulate." in explanation and "registers" in explanation
