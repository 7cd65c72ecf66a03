"""Benchmarks and experiments. Run each from the repository root: `python -m experiments.NAME`."""
