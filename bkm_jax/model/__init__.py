"""What the model is: its prior, kernels and kinds of supervision (paper §2 and §3)."""
