"""The text of each file that `perftrack init` writes."""

import json
import re
import string
from importlib import resources
from typing import Any


class _Template(string.Template):
    delimiter = "%"  # a workflow is full of dollars and braces


def config(settings: dict[str, Any]) -> str:
    lines = [f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in settings.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def example(package: str) -> str:
    return _Template(_read("example.py.txt")).substitute(package=package)


def workflow(branch: str, config_path: str, results_dir: str, setup: str | None = None) -> str:
    """The paths start at the repository's root. `setup` is the steps that put perftrack on the PATH."""
    literal_branch = re.sub(r"([+!])", r"\\\1", branch)  # GitHub reads it as a pattern
    values = {"branch": literal_branch, "config": config_path, "results": results_dir}
    quoted = {key: json.dumps(value, ensure_ascii=False) for key, value in values.items()}
    steps = setup or _read("workflow-setup.yml")
    return _Template(_read("workflow.yml")).substitute(quoted, setup=steps.rstrip("\n"))


def _read(name: str) -> str:
    return resources.files(__package__).joinpath("templates", name).read_text(encoding="utf-8")
