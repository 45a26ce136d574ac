"""Replaces parts of asv for the length of a block, and passes errors across its boundary."""

import contextlib
from collections.abc import Iterator

from asv import util

from perftrack.errors import PerftrackError


@contextlib.contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """`owner` is a module, a class or an object that defines these attributes itself."""
    originals = {name: vars(owner)[name] for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in originals.items():
            setattr(owner, name, value)


@contextlib.contextmanager
def as_user_errors() -> Iterator[None]:
    """asv prints its own `UserError` as a message, and anything else as a traceback."""
    try:
        yield
    except PerftrackError as error:
        raise util.UserError(str(error)) from error
