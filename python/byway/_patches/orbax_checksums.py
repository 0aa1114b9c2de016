"""The files that Orbax itself writes about a tree, in which a changed bit would go unnoticed.

Their checksums are written when a save is finalized, and verified whenever Orbax reads the tree's
metadata. `crates/checkpoint/src/verify.rs` reads the same file.
"""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from byway._checkpoints import settings

_CHECKSUMS = "_BYWAY_CHECKSUMS"
_TREE, _SHARDINGS, _STRINGS = "_METADATA", "_sharding", "_strings.json"

# Each only waits for storage.
_THREADS = 32


async def finalize_async(stock: Callable[..., Any], self: Any, directory: Any) -> None:
    await stock(self, directory)
    if settings.is_enabled():
        await asyncio.to_thread(_write, directory)


async def read_metadata_file(
    stock: Callable[..., Any], self: Any, directory: Any, **options: Any
) -> Any:
    if settings.is_enabled():
        await asyncio.to_thread(_verify, directory)
    return await stock(self, directory, **options)


def _write(folder: Any) -> None:
    if (text := _read(folder / _TREE)) is None:
        return
    names = [_TREE, _SHARDINGS, _STRINGS]
    names += [f"array_metadatas/{path.name}" for path in folder.glob("array_metadatas/process_*")]
    tree = json.loads(text)
    leaves = Counter(
        ".".join(str(key["key"]) for key in leaf["key_metadata"])
        for leaf in tree["tree_metadata"].values()
        if not leaf["value_metadata"].get("skip_deserialize")
        and leaf["value_metadata"].get("value_type") != "string"
    )
    # The client and the workers write to indexes of their own, and a merge keeps only one entry.
    for name in (name for name, count in leaves.items() if count > 1):
        raise ValueError(f"cannot save to {folder}: two leaves of the tree are stored as {name!r}")
    # In OCDBT, the arrays' metadata is inside nodes that have checksums.
    if not tree.get("use_ocdbt"):
        document = "zarr.json" if tree.get("use_zarr3") else ".zarray"
        names += [f"{name}/{document}".lstrip("/") for name in leaves]
    digests = {name: digest for name, digest in _digests(folder, names).items() if digest}
    (folder / _CHECKSUMS).write_text(json.dumps({"sha256": digests}, indent=1))


def _verify(folder: Any) -> None:
    if (text := _read(folder / _CHECKSUMS)) is None:
        return
    try:
        expected = dict(json.loads(text)["sha256"])
    except (ValueError, KeyError, TypeError):
        raise _damaged(folder, _CHECKSUMS, "is malformed") from None
    for name, digest in _digests(folder, expected).items():
        # Users delete the shardings to restore on other devices.
        if digest is None and name != _SHARDINGS:
            raise _damaged(folder, name, "is missing")
        if digest is not None and digest != expected[name]:
            raise _damaged(folder, name, "does not match its checksum")


def _damaged(folder: Any, name: str, why: str) -> ValueError:
    return ValueError(
        f"the checkpoint in {folder} is damaged: {name} {why}. If it was changed on purpose, "
        f"delete {_CHECKSUMS}"
    )


def _digests(folder: Any, names: Iterable[str]) -> dict[str, str | None]:
    def digest(name: str) -> tuple[str, str | None]:
        content = _read(folder / name)
        return name, None if content is None else hashlib.sha256(content).hexdigest()

    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(pool.map(digest, names))


def _read(path: Any) -> bytes | None:
    # What a missing file raises depends on the library that reaches the store.
    return bytes(path.read_bytes()) if path.exists() else None
