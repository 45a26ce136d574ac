"""`perftrack doctor`: whether this machine and this project can give measurements worth keeping."""
