"""`perftrack gate`: decides whether a change may merge."""
