"""The only code that reads or writes the results folder. docs/formats.md describes its files."""
