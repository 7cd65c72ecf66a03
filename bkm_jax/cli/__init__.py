"""The `bkm` command."""
