"""What lasts for one asv command: the card's identity, its ceilings, the peers' values and the journal."""

import datetime
import functools
import time
import uuid
from pathlib import Path
from typing import Any

from asv import util
from asv.console import log
from asv.machine import Machine

from perftrack.store.documents import UnreadableFileError, load_machine
from perftrack.store.journal import Journal
from perftrack.store.sidefile import Run
from perftrack.text import time_left
from perftrack.worker.client import identify_device

# Two commands that agree on these options are the same one, and the later resumes the earlier.
_COMMAND_OPTIONS = ("range_spec", "bench", "attribute", "env_spec", "machine", "steps", "date_period")


class Session:
    def __init__(self, conf: Any, options: dict[str, Any], resumable: bool) -> None:
        self.conf = conf
        self.options = options
        self.run_id = uuid.uuid4().hex[:8]
        self.peers: dict[tuple[str, str], dict[str, Any]] = {}
        """By environment and series. Peers do not change with the commit, so they are measured once."""
        self._began = time.monotonic()
        self._resumable = resumable

    @functools.cached_property
    def run(self) -> Run:
        return Run(datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"), identify_device())

    @functools.cached_property
    def journal(self) -> Journal | None:
        if not self._resumable:
            return None
        command = [self.run.identity.machine, *(self.options.get(key) for key in _COMMAND_OPTIONS)]
        journal = Journal(Path(self.conf.env_dir, "journal"), command)
        if journal.saved:
            log.info(f"Resuming: {len(journal.saved)} series were saved before this command was cut short")
        return journal

    def finish(self) -> None:
        if self.journal is not None:
            self.journal.finish()

    def machine(self, name: str | None) -> Any:
        """asv's `Machine`. Its fields key the graphs, so the host's name and the driver stay out."""
        identity = self.run.identity
        machine = Machine()
        vars(machine).update({"machine": name or identity.machine, identity.kind: identity.model})
        try:
            stored = load_machine(Path(self.conf.results_dir, machine.machine))
        except UnreadableFileError:
            return machine
        if stored.get("gpu") != vars(machine).get("gpu"):
            raise util.UserError(
                f"The history of machine '{machine.machine}' was not measured on {identity.model}. "
                "Leave out --machine, or choose a new name."
            )
        if stored.keys() - {"version", *vars(machine)}:  # keep the fuller description that plain asv wrote
            machine.__dict__ = {key: value for key, value in stored.items() if key != "version"}
        return machine

    def log_time_left(self) -> None:
        done, total = log._count, log._total
        if 0 < done < total:
            log.info(f"About {time_left(self._began, done, total)} left")
