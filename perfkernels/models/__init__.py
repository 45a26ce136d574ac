"""Changes to whole models, in terms of no library."""
