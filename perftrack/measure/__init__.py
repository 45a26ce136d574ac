"""Measurements of one call on the current device. Nothing here knows about asv or git."""
