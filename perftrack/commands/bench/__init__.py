"""`perftrack bench`: measures a family on the working tree, beside its peers."""
