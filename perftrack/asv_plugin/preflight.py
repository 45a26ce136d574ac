"""Looks at the configuration and the clone before any of asv's commands starts."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asv import util
from asv.commands import Command
from asv.config import _get_config_path
from asv.console import log
from asv.repo import NoSuchNameError

from perftrack.asv_plugin.patching import as_user_errors
from perftrack.errors import PerftrackError
from perftrack.project.config import ENVIRONMENT_TYPE, ConfigFile, resolve_branches
from perftrack.project.git import SHALLOW_WARNING, local_repository

_NEED_HISTORY = ("Compare", "Continuous", "Find", "Profile", "Publish", "Run")


def install() -> None:
    for command in util.iter_subclasses(Command):
        if "run_from_conf_args" in vars(command):
            _wrap(command)


def _wrap(command: Any) -> None:
    stock = vars(command)["run_from_conf_args"].__func__

    def wrapper(cls: Any, conf: Any, args: Any, **kwargs: Any) -> Any:
        path = Path(args.config or _get_config_path())
        with as_user_errors(), _checked(conf, path, command.__name__ in _NEED_HISTORY):
            return stock(cls, conf, args, **kwargs)

    command.run_from_conf_args = classmethod(wrapper)


@contextlib.contextmanager
def _checked(conf: Any, path: Path, needs_history: bool) -> Iterator[None]:
    ours = conf.environment_type == ENVIRONMENT_TYPE
    try:
        warnings = list(ConfigFile(path).warnings())
    except PerftrackError as mistake:
        if ours:
            raise
        warnings = [str(mistake)]  # a suite that ran before the plugin was added must still run
    for warning in warnings:
        log.warning(warning)
    repository = local_repository(Path(conf.repo)) if needs_history else None
    if repository is None:
        yield
        return
    if ours or not repository.has(util.git_default_branch()):
        resolve_branches(conf, repository)
    if repository.shallow:
        log.warning(SHALLOW_WARNING)
    try:
        yield
    except NoSuchNameError as error:
        raise PerftrackError(f"Unknown commit {error}.{repository.shallow_hint()}") from error
    except util.ProcessError as error:
        if Path(error.args[0]).name != "git":
            raise
        raise PerftrackError(f"git failed: {error.stderr.strip()}{repository.shallow_hint()}") from error
