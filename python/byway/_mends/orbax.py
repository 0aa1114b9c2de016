"""Orbax's handlers for `jax.Array`, which pull every byte through the client unless told otherwise.

They are mended when Orbax is imported, so a script that does not use it pays nothing.
"""

import logging

from byway._after_import import after_import


def install() -> None:
    after_import("orbax.checkpoint", _mend)


def _mend() -> None:
    try:
        from byway._checkpoints import handler
        from byway._mends import preemption

        handler.install()
        preemption.mend_orbax()
    except (AttributeError, ImportError) as error:
        logging.getLogger("byway").warning(
            "checkpoints will pass through the client, as this Orbax does not fit: %s", error
        )
