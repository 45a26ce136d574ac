"""Entry point of the `perftrack` command."""

from perftrack.commands.stopping import exit_on_error, stop_on_signals
from perftrack.errors import PerftrackError
from perftrack.project import git_variables


def main() -> None:
    stop_on_signals()
    git_variables.forget()
    with exit_on_error():
        try:
            from perftrack.commands.cli import app
        except ModuleNotFoundError as error:
            raise PerftrackError(
                f"it needs {error.name}: install the package with its [track] extra."
            ) from error
        app(prog_name="perftrack")


if __name__ == "__main__":
    main()
