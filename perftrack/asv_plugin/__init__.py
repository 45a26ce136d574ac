"""All of perftrack's contact with asv's internals.

asv.conf.json loads it with `"plugins": [".perftrack.asv_plugin"]`.
"""


def setup() -> None:
    """asv calls this once it has read its configuration."""
    # Imported here: workers import this package too, and must not pay for asv.
    from perftrack.asv_plugin import hooks

    hooks.install()
