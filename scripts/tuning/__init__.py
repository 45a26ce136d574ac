"""Offline searches for launch settings. Run `python -m scripts.tuning FAMILY` on a GPU."""
