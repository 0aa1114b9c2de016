"""What travels from a script to the workers along with its colocated functions."""

import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Self

import jax

# No pickle begins like this, so the function of a client without the package is told apart.
_MAGIC = b"\0byway"

# The options that change what a function computes. Each has a context manager of its name.
_SETTINGS = (
    "enable_x64",
    "default_matmul_precision",
    "default_prng_impl",
    "threefry_partitionable",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
    "debug_nans",
    "debug_infs",
    "disable_jit",
)

type Settings = tuple[tuple[str, Any], ...]


class Manifest(NamedTuple):
    """Which modules are a script's own, and where a worker gets them."""

    queue: int
    names: frozenset[str]
    # Rises when the script has reloaded a module.
    generation: int


class Module(NamedTuple):
    """One of a script's own modules. Paths are the client's."""

    # None for a namespace package.
    path: str | None
    # None for an extension module.
    source: bytes | None
    # A package's.
    folders: list[str] | None
    # The digest of its own file, and of those beside it that it names.
    files: dict[str, str]


class Envelope(NamedTuple):
    settings: Settings
    manifest: Manifest | None
    contents: bytes

    def encode(self) -> bytes:
        return _MAGIC + pickle.dumps(tuple(self))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        if data.startswith(_MAGIC):
            return cls(*pickle.loads(data[len(_MAGIC) :]))
        return cls((), None, data)


def current_settings() -> Settings:
    return tuple((name, getattr(jax.config, f"jax_{name}")) for name in _SETTINGS)


@contextmanager
def applied(settings: Settings) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in settings:
            stack.enter_context(getattr(jax, name)(value))
        yield
