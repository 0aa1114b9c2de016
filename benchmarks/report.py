"""Rows of results, their targets, and the table that shows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

# The seconds that byway and then its peer took for one operation, in neighbouring rounds.
type Pair = tuple[float, float]


@dataclass(frozen=True)
class Row:
    """One line of the table. A missed row fails the run if it is `required`."""

    work: str
    ours: str
    target: str
    met: bool
    peer: str = ""
    ratio: str = ""
    required: bool = False


def rate_row(work: str, peer: str, pairs: Sequence[Pair], *, at_least: float) -> Row:
    """Compare operations per second, where more is better."""
    ratios = [theirs / ours for ours, theirs in pairs]
    ours, theirs = (_rate(1 / median(side)) for side in zip(*pairs, strict=True))
    met = median(ratios) >= at_least
    return Row(work, ours, f">= {at_least}", met, f"{theirs}, {peer}", _spread(ratios))


def time_row(work: str, peer: str, pairs: Sequence[Pair], *, at_most: float) -> Row:
    """Compare the time of one operation, where less is better."""
    ratios = [ours / theirs for ours, theirs in pairs]
    ours, theirs = (_duration(median(side)) for side in zip(*pairs, strict=True))
    met = median(ratios) <= at_most
    return Row(work, ours, f"<= {at_most}", met, f"{theirs}, {peer}", _spread(ratios))


def format_table(rows: Sequence[Row]) -> str:
    """Lay the rows out as a Markdown table that is also easy to read in a terminal."""
    lines = [["Work", "byway", "Peer", "Ratio (range)", "Target", "Result"]]
    lines += [
        [row.work, row.ours, row.peer, row.ratio, row.target, "met" if row.met else "MISSED"]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _spread(ratios: Sequence[float]) -> str:
    if len(ratios) == 1:
        return f"{ratios[0]:.3f}"
    return f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def _rate(per_second: float) -> str:
    return f"{per_second:,.0f}/s" if per_second >= 100 else f"{per_second:#.3g}/s"


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.1 else f"{seconds * 1e3:.2f} ms"
