"""What every kernel family shares: backend choice, argument checks and launching."""
