"""Adapters for other libraries. Each is imported by its own name, and its library is optional."""
