"""Long-lived processes that time a round on request, and alternating rounds between two of them.

A request is one line of JSON on the contestant's stdin, and its reply one line on stdout.
`benchmarks.programs.serve` is the other end.
"""

import json
import os
import select
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from benchmarks.report import Pair

ROOT = Path(__file__).resolve().parent.parent
REPLY_TIMEOUT = 300
EXIT_TIMEOUT = 15


class BenchmarkError(Exception):
    """A contestant could not run, or gave a wrong result."""


class Round(NamedTuple):
    """The seconds that a round took, and what it computed."""

    seconds: float
    value: Any


class Contestant:
    """A running benchmark program."""

    def __init__(self, name: str, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        assert process.stdin and process.stdout
        self.name, self.pid = name, process.pid
        self._requests, self._replies, self._log = process.stdin, process.stdout, log
        # The other processes of the program, which get each request too.
        self.copies: list[IO[str]] = []

    def run(self, work: str, count: int, timeout: float = REPLY_TIMEOUT) -> Round:
        """Have the program do `work`, `count` times over."""
        self.send([work, count])
        return Round(*self.receive(f"running {work}", timeout))

    def send(self, request: object) -> None:
        # A program that has ended is reported by `receive`, along with its last words.
        with suppress(BrokenPipeError):
            for copy in self.copies:
                print(json.dumps(request), file=copy, flush=True)
            self._requests.write(json.dumps(request).encode() + b"\n")

    def receive(self, doing: str, timeout: float = REPLY_TIMEOUT) -> Any:
        """Wait for the next reply. `doing` goes into the error if none comes."""
        if not select.select([self._replies], [], [], timeout)[0]:
            raise self._failure(f"gave no reply for {timeout} s while {doing}")
        if not (line := self._replies.readline()):
            raise self._failure(f"ended while {doing}")
        try:
            return json.loads(line)
        except ValueError:
            raise self._failure(f"printed {line!r} on stdout while {doing}") from None

    def _failure(self, what: str) -> BenchmarkError:
        self._log.seek(0)
        output = self._log.read().decode(errors="replace").splitlines()[-30:]
        return BenchmarkError("\n  ".join([f"{self.name} {what}", *output]))


class Restless(Contestant):
    """A program that is busy even when idle, and so is stopped while its rival runs."""

    def run(self, work: str, count: int, timeout: float = REPLY_TIMEOUT) -> Round:
        os.kill(self.pid, signal.SIGCONT)
        result = super().run(work, count, timeout)
        os.kill(self.pid, signal.SIGSTOP)
        return result


@contextmanager
def start(
    name: str, command: Sequence[str], env: Mapping[str, str], kind: type[Contestant] = Contestant
) -> Iterator[Contestant]:
    """Start a program, wait until it is ready, and afterwards stop it and all that it started."""
    with (
        tempfile.TemporaryFile("a+b") as log,
        subprocess.Popen(
            command,
            bufsize=0,
            cwd=ROOT,
            env={**os.environ, **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        try:
            contestant = kind(name, process, log)
            contestant.receive("starting")
            yield contestant
        finally:
            _stop(process)


def alternate(
    ours: Callable[[], Round], theirs: Callable[[], Round], pairs: int
) -> list[tuple[Round, Round]]:
    """Run a pair of rounds to warm up, then `pairs` more. The sides take turns to go first."""
    rounds = []
    for number in range(pairs + 1):
        if number % 2:
            rounds.append((ours(), theirs()))
        else:
            first = theirs()
            rounds.append((ours(), first))
    return rounds[1:]


def race(
    ours: Contestant,
    theirs: Contestant,
    work: str,
    count: int,
    pairs: int,
    expected: object,
    peer_expected: object = None,
) -> list[Pair]:
    """Time the same work on both sides, where every round must compute `expected`.

    A peer that does not compute must give `peer_expected` instead.
    """

    def checked(contestant: Contestant, expected: object) -> Round:
        result = contestant.run(work, count)
        if result.value != expected:
            raise BenchmarkError(
                f"{contestant.name} computed {result.value} for {work}, not {expected}"
            )
        return result

    rounds = alternate(
        lambda: checked(ours, expected), lambda: checked(theirs, peer_expected or expected), pairs
    )
    return per_operation(rounds, count)


def per_operation(rounds: Sequence[tuple[Round, Round]], count: int) -> list[Pair]:
    """The seconds that one operation took, given rounds of `count` operations."""
    return [(ours.seconds / count, theirs.seconds / count) for ours, theirs in rounds]


def _stop(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin
    try:
        process.send_signal(signal.SIGCONT)
        process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(EXIT_TIMEOUT)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
