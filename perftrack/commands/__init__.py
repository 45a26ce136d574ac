"""The `perftrack` command line, with a module or a folder for each command."""
