"""All of perftrack's contact with asv's internals.

asv.conf.json loads it with `"plugins": [".perftrack.asv_plugin"]`.
"""

import functools


@functools.cache
def setup() -> None:
    """asv calls this once it has read its configuration."""
    # Imported here: workers import this package too, and must not pay for asv.
    from asv.commands.compare import Compare
    from asv.commands.continuous import Continuous
    from asv.commands.find import Find

    from perftrack.asv_plugin import compare, find, hooks

    Find.run = staticmethod(find.run_find)  # first, because the hooks wrap it
    hooks.install()
    Compare.run = staticmethod(functools.partial(compare.run_compare, Compare.run))
    Continuous.run = staticmethod(functools.partial(compare.run_continuous, Continuous.run))
