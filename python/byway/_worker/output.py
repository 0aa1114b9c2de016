"""Sends what a session's code prints on a worker to that session's client."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, TextIO

_LINE_LENGTH = 4096


class Output:
    """Takes over `sys.stdout` and `sys.stderr`. What belongs to no session goes where it did."""

    def __init__(
        self, send: Callable[[int, list[str]], None], caller: Callable[[], int | None]
    ) -> None:
        self._send = send
        self._caller = caller
        self._pid = os.getpid()
        self._unfinished = threading.local()
        sys.stdout, sys.stderr = _Stream(self, sys.stdout), _Stream(self, sys.stderr)

    def take(self, text: str) -> bool:
        """Whether the text is a session's, and so has been dealt with."""
        session = self._caller()
        if session is None or os.getpid() != self._pid:
            return False
        text = getattr(self._unfinished, "text", "") + text.encode(errors="replace").decode()
        # A progress bar redraws itself after a carriage return.
        *ended, rest = re.split(r"\r*\n|\r", text)
        lines = [piece for line in ended for piece in _cut(line)]
        *full, self._unfinished.text = _cut(rest)
        if lines or full:
            self._send(session, lines + full)
        return True

    def end_line(self) -> None:
        if getattr(self._unfinished, "text", ""):
            self.take("\n")


class _Stream:
    def __init__(self, output: Output, stock: TextIO) -> None:
        self._output = output
        self._stock = stock

    def write(self, text: str) -> int:
        if not isinstance(text, str) or not self._output.take(text):
            self._stock.write(text)
            self._stock.flush()
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)


def _cut(line: str) -> list[str]:
    return [line[at : at + _LINE_LENGTH] for at in range(0, len(line) or 1, _LINE_LENGTH)]
