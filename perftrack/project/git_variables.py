"""Keeps the variables that git gives to a hook away from every process that perftrack starts.

They outrank the current folder, so with them a checkout of ours would write to the user's index.
"""

import os

# How to reach a remote and where the settings are. None of these names a repository.
_HARMLESS = (
    "GIT_ALLOW_PROTOCOL",
    "GIT_ASKPASS",
    "GIT_CONFIG_COUNT",
    "GIT_CONFIG_GLOBAL",
    "GIT_CONFIG_KEY_",
    "GIT_CONFIG_NOSYSTEM",
    "GIT_CONFIG_SYSTEM",
    "GIT_CONFIG_VALUE_",
    "GIT_DISCOVERY_ACROSS_FILESYSTEM",
    "GIT_EXEC_PATH",
    "GIT_HTTP_",
    "GIT_LFS_",
    "GIT_PROXY_",
    "GIT_SSH",
    "GIT_SSL_",
    "GIT_TERMINAL_PROMPT",
)
IDENTITY = ("GIT_AUTHOR_", "GIT_COMMITTER_")
_forgotten: dict[str, str] = {}


def clean_environment(keep: tuple[str, ...] = ()) -> dict[str, str]:
    """This process's variables, without git's other than those that start with one of `keep`."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name.startswith(_HARMLESS + keep)
    }


def forget(keep: tuple[str, ...] = ()) -> None:
    """Take them out of this process, so that asv's git calls, builds and workers inherit none."""
    for name in os.environ.keys() - clean_environment(keep).keys():
        _forgotten[name] = os.environ.pop(name)


def hook_index() -> str | None:
    """The index of the commit that git is making, if one of its hooks started this process."""
    return os.environ.get("GIT_INDEX_FILE") or _forgotten.get("GIT_INDEX_FILE")
