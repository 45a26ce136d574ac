"""Errors that reach the user as a message."""


class PerftrackError(Exception):
    """Something the user can put right. The message names the cause."""


class WrongPackageError(PerftrackError):
    """The code being measured was imported from outside the checkout under test."""


class ToleranceError(PerftrackError):
    """A kernel's result is too far from its reference for its speed to count."""


def summarize(error: BaseException) -> str:
    """An error as one line."""
    if isinstance(error, PerftrackError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:300]
