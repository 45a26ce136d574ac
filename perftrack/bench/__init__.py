"""One-off sweeps of the working tree, beside the peers."""
