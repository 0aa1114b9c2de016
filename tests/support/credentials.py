"""Credentials files for tests: a right one, and wrong ones made from it."""

import re
from pathlib import Path
from typing import NamedTuple

from harness import BYWAY, run


class Files(NamedTuple):
    right: Path
    wrong_token: Path
    other_cluster: Path


def token(file: Path) -> str:
    return re.findall(r"token: (\S+)", file.read_text())[0]


def make(folder: Path) -> Files:
    files = Files(*(folder / name for name in Files._fields))
    for file in files.right, files.other_cluster:
        run([BYWAY, "credentials", "create", file])
    files.wrong_token.touch(0o600)
    text = files.right.read_text()
    files.wrong_token.write_text(text.replace(token(files.right), token(files.other_cluster)))
    return files
