"""Makes `asv publish` write perftrack's report."""

import functools
from typing import Any

from asv import util
from asv.commands.publish import Publish
from asv.console import log
from asv.repo import get_repo

from perftrack.errors import PerftrackError


@functools.cache
def install() -> None:
    stock = Publish.run

    def run(conf: Any, range_spec: str | list[str] | None = None, pull: bool = True) -> Any:
        repo = get_repo(conf)
        if repo.dvcs != "git":
            log.warning("perftrack's report needs a git repository. Writing asv's own pages.")
            return stock(conf, range_spec, pull)
        # Imported here: asv's other commands should not wait for numpy and jinja2.
        from perftrack.asv_plugin.publish_run import publish

        if pull:
            repo.pull()
        try:
            return publish(conf, repo, range_spec)
        except PerftrackError as error:
            raise util.UserError(str(error)) from error

    Publish.run = staticmethod(run)
