"""`perftrack calibrate`: measures the gate itself, on a throwaway project with known changes."""
