"""ReLU linear attention, alone and between its two projections."""
