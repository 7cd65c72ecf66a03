"""A fit's posterior draws, and the predictions, explanations and diagnostics made from them."""
