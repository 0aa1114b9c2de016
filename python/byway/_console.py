"""Where the script's user is: its stderr, and the cells of a notebook."""

import sys
from collections.abc import Callable
from contextlib import suppress


def say(message: str) -> None:
    """Writes one line to the script's stderr, which may be closed."""
    with suppress(OSError, ValueError):
        print(f"byway: {message}", file=sys.stderr, flush=True)


def on_cell(event: str, callback: Callable[[], object]) -> None:
    """In IPython, has `callback` called at the `pre_execute` or `post_execute` of each cell."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None:
        shell.events.register(event, callback)
