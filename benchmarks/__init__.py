"""The asv suite: one file for each kernel family."""
