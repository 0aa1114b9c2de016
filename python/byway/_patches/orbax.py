"""Orbax's handlers for `jax.Array`, which would pull every byte through the client."""

from byway._checkpoints import handler


def install() -> None:
    handler.install()
