"""The variables that steer saves and restores. Each is read when it is needed."""

import math
import os

import jax

from byway._patches import backend


def is_enabled() -> bool:
    """Whether JAX is on a cluster, and the script has not turned the checkpoint patches off."""
    return (
        os.environ.get("BYWAY_CHECKPOINT_MEND", "1").strip() != "0"
        and backend.address_of(jax.devices()[0].client) is not None
    )


def timeout_seconds(default: float = 3600.0) -> float:
    text = os.environ.get("BYWAY_CHECKPOINT_TIMEOUT", "").strip()
    try:
        seconds = float(text or default)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"BYWAY_CHECKPOINT_TIMEOUT must be seconds above 0, not {text!r}")
    return min(seconds, 1e9)


def zstd_level(algorithm: str = "zstd", level: int | None = None) -> int | None:
    """Orbax and JAX ask for zstd by default, so only a level that is spelled out is a request."""
    if algorithm == "none":
        return None
    if level is not None:
        return int(level)
    text = os.environ.get("BYWAY_CHECKPOINT_ZSTD", "").strip()
    try:
        return int(text or 0) or None
    except ValueError:
        raise ValueError(f"BYWAY_CHECKPOINT_ZSTD must be a level such as 1, not {text!r}") from None
