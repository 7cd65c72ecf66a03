"""The scikit-learn estimator, and what it needs around the sampler."""
