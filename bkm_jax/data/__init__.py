"""Checks the input of `fit`, and gathers the bags and all that is known of their labels."""
