"""The methods that we are compared with."""
