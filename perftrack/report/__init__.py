"""What people read: the static site that `asv publish` writes, and the gate's tables."""
