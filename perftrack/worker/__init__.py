"""Processes that measure. A zygote imports torch once, and forks a fresh worker whenever one is needed."""
