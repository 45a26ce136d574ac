"""The host side that every kernel family shares: ops, targets, launches and argument checks."""
