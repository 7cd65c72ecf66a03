"""The path of a fit, from checked arguments to a posterior. Start at `path.py`."""
