"""`perftrack init`: the files that another repository needs to be tracked."""
