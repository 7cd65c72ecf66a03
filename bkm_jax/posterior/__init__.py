"""What a fit leaves: draws, and the predictions, explanations and diagnostics that they give."""
