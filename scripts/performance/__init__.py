"""Writes the tables of docs/performance.md and the README from recorded results."""
