"""Decides whether a change may merge."""
