"""The kinds of label that the pooled model can learn, one to a file."""
