"""Adapters for other libraries, which are optional. `discovery.py` loads each when its library is in use."""
