"""The command's entry point: runs a subcommand, and turns mistakes into one plain message."""

import atexit
import gc
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from dataclasses import fields

from bkm_jax.cli.app import app
from bkm_jax.cli.options import ModelOptions, ReadOptions
from bkm_jax.folders import cache_settings

# Net allocations between two runs of the garbage collector. Python's default is far lower.
_GC_THRESHOLD = 200_000

# The library's messages name Python arguments, whose flags are the same words. This matches a
# snake_case word, or a single word in backticks, unless it is part of a path or is in quotes.
_ARGUMENT = re.compile(r"(?<![\w'\"/.-])`?([a-z]+(?:_[a-z]+)+|(?<=`)[a-z]+)`?(?![\w'\"/]|\.\w)(=?)")
_FLAGS = {field.name for kind in (ModelOptions, ReadOptions) for field in fields(kind)}
_FLAGS |= {"thumbnail", "folds", "pixel_size", "slide_size"}
# Messages use this word for the labels themselves, wherever they came from.
_FLAGS.remove("instance_labels")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `bkm`."""
    if arguments is None:
        # Imports make a great many objects that last. Looking through them for garbage, as they
        # come and again on leaving, would take a quarter of a short command's time.
        gc.set_threshold(_GC_THRESHOLD)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A redirected table would otherwise take the console's code page.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # The command has the process to itself, so the cache can serve more than the chains.
        os.environ.update({name.upper(): str(value) for name, value in cache_settings().items()})
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
        try:
            app(arguments, prog_name="bkm")
        except OSError as error:
            _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error))
        except (MemoryError, RuntimeError) as error:
            # JAX reports a full GPU as a runtime error.
            if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
                raise
            _fail("Out of memory. Use less data, or lower --num-chains or --num-active.")
        except (ValueError, ImportError) as error:
            _fail(str(error))


def _with_flags(message: str) -> str:
    """Rewrite the Python arguments in a message as flags: `num_chains` becomes --num-chains."""

    def flag(match: re.Match[str]) -> str:
        name = match[1]
        return f"--{name.replace('_', '-')}{match[2]}" if name in _FLAGS else match[0]

    return _ARGUMENT.sub(flag, message)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    text = _with_flags(str(message)).replace("summary()", "`bkm summary`")
    text = text.replace("hamiltonian=True", "--hamiltonian")
    print(f"Warning: {text}", file=sys.stderr)


def _fail(message: str) -> None:
    print(f"Error: {_with_flags(message)}", file=sys.stderr)
    sys.exit(1)
