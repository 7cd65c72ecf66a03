"""Bayesian multiple-instance learning in JAX."""
