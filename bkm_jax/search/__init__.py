"""Modes of the paper's model, and the choice of its open settings by their evidence."""
