"""The outcome of each check, printed as it becomes known."""

import enum
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Verdict(enum.StrEnum):
    OK = "ok"
    SKIPPED = "skip"
    WARNING = "warn"
    FAILED = "FAIL"


class Finding(NamedTuple):
    verdict: Verdict
    check: str
    detail: str
    advice: str = ""


class Report:
    def __init__(self) -> None:
        self._counts = Counter[Verdict]()

    @property
    def has_failed(self) -> bool:
        return self._counts[Verdict.FAILED] > 0

    def add(self, findings: Iterable[Finding]) -> None:
        for verdict, check, detail, advice in findings:
            self._counts[verdict] += 1
            first, _, rest = f"{detail}\n{advice}".strip().partition("\n")
            lines = f"{verdict:4}  {check}: {first}\n{textwrap.indent(rest, ' ' * 6)}"
            print(lines.rstrip(), flush=True)

    def summary(self) -> str:
        passed, warned, failed = (
            self._counts[verdict] for verdict in (Verdict.OK, Verdict.WARNING, Verdict.FAILED)
        )
        return f"{passed} ok, {warned} with a warning, {failed} failed"


def merged(by_worker: Mapping[int, Iterable[Finding]]) -> list[Finding]:
    """Each distinct finding once, with the workers that it holds for."""
    workers: dict[Finding, list[int]] = {}
    for worker, findings in by_worker.items():
        for finding in findings:
            workers.setdefault(finding, []).append(worker)
    return [f._replace(check=f"{f.check} of {name(ids)}") for f, ids in workers.items()]


def name(workers: list[int]) -> str:
    """Such as `workers 0, 3-7`."""
    firsts = [worker for worker in workers if worker - 1 not in workers]
    lasts = [worker for worker in workers if worker + 1 not in workers]
    runs = (f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
    return f"worker{'s' * (len(workers) > 1)} {', '.join(runs)}"
