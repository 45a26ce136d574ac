"""The smallest changes that count, in the gate and in the report alike."""

MEMORY_THRESHOLD = 0.02
# A new order of summation moves a rounding error by a few percent, and is no loss of accuracy.
ERROR_THRESHOLD = 0.10
