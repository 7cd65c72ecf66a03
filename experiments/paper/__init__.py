"""One command for each result of the paper."""
