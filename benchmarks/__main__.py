"""Run byway and its peers in alternating pairs, check the results, and print the ratios."""

import argparse
import signal
import sys
from collections.abc import Callable, Iterator

from benchmarks import (
    accelerator,
    calibration,
    calls,
    checkpoints,
    collectives,
    hosts,
    idle,
    memory,
    profiling,
    recovery,
    scale,
    sizes,
    startup,
    training,
    transfers,
    trees,
)
from benchmarks.contest import BenchmarkError
from benchmarks.report import Row, format_table

# To add a topic, write a module whose `run(pairs)` yields rows, and list it here.
TOPICS: dict[str, Callable[[int], Iterator[Row]]] = {
    "calls": calls.run,
    "training": training.run,
    "models": training.run_models,
    "recovery": recovery.run,
    "accelerator": accelerator.run,
    "transfers": transfers.run,
    "trees": trees.run,
    "idle": idle.run,
    "scale": scale.run,
    "sizes": sizes.run,
    "profiling": profiling.run,
    "checkpoints": checkpoints.run,
    "startup": startup.run,
    "memory": memory.run,
    "calibration": calibration.run,
    "collectives": collectives.run,
    "hosts": hosts.run,
}


def main() -> int:
    args = parse_arguments()
    rows: list[Row] = []
    errors = []
    for name in dict.fromkeys(args.topics or TOPICS):
        print(f"measuring {name}", file=sys.stderr)
        try:
            rows.extend(TOPICS[name](args.pairs))
        except BenchmarkError as error:
            errors.append(f"error in {name}: {error}")
    if rows:
        print(f"\n{format_table(rows)}\n", flush=True)
    if any(row.peer for row in rows):
        print(
            f"Timings and ratios are medians of alternating pairs (n = {args.pairs}).", flush=True
        )
    errors += [
        f"error: target missed: {row.work}"
        for row in rows
        if not row.met and (row.required or args.strict)
    ]
    for message in errors:
        print(message, file=sys.stderr)
    return 1 if errors else 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="A wrong result or growing memory fails the run. A slow one does with --strict.",
    )
    add = parser.add_argument
    add("topics", nargs="*", metavar="NAME", help=f"any of {', '.join(TOPICS)} (default: all)")
    add("--pairs", type=int, default=7, help="timed rounds of each side (default: %(default)s)")
    add("--strict", action="store_true", help="fail if any target is missed")
    args = parser.parse_args()
    if unknown := [name for name in args.topics if name not in TOPICS]:
        parser.error(f"no topic is called {unknown[0]}; choose from {', '.join(TOPICS)}")
    if args.pairs < 1:
        parser.error("--pairs must be 1 or more")
    return args


if __name__ == "__main__":
    # Unwinding stops the contestants, which have sessions of their own and get no signal.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
