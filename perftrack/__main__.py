"""Entry point of the `perftrack` command."""

import sys


def main() -> None:
    try:
        from perftrack.commands.cli import app
    except ModuleNotFoundError as error:
        print(f"perftrack needs {error.name}: install the package with its [track] extra.", file=sys.stderr)
        sys.exit(2)
    app(prog_name="perftrack")


if __name__ == "__main__":
    main()
