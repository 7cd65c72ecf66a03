"""The pooled model: a kernel machine f over instances, whose values are pooled into a bag's score.

Only `density.py`, `moves.py`, `problem.py` and `products.py` import JAX. The rest is NumPy, so
that modes and predictions compile nothing.
"""
