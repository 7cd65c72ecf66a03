"""`python -m bkm_jax` is the `bkm` command."""

from bkm_jax.cli.main import main

main()
