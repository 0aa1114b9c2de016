"""Folders with names like `run[1]`, which etils reads as a pattern when it searches them.

Orbax then finds none of the indexes that it has to merge, and commits a step that has no arrays.
"""

import fnmatch
import re
from collections.abc import Callable, Iterator
from typing import Any


def glob(stock: Callable[..., Iterator[Any]], self: Any, pattern: str) -> Iterator[Any]:
    if "**" in pattern or not (re.search(r"[*?[]", str(self)) and self.is_dir()):
        return stock(self, pattern)
    found = [self]
    for part in pattern.split("/"):
        entries = (entry for folder in found if folder.is_dir() for entry in folder.iterdir())
        found = [entry for entry in entries if fnmatch.fnmatchcase(entry.name, part)]
    return iter(found)
