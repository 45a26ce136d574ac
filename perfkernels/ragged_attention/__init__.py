"""Softmax attention within each of many packed sequences."""
