"""Decides what kind a series is, its threshold, whether it changed, and why."""
