"""Train with a kill, freeze, notice or hang about every 30 s, on byway and multi-controller JAX."""

import argparse
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import isolation
from benchmarks.contest import BenchmarkError
from scripts.chaos.cluster import ChaosError

from . import faults, on_byway


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.soak", description=__doc__)
    add = parser.add_argument
    add("--minutes", type=float, default=30, help="how long each runtime trains (default: 30)")
    add("--seed", type=int, default=0, help="the same seed and length give the same faults")
    add("--only", choices=["byway", "peer"], help="run one half")
    args = parser.parse_args()
    if not 1 <= args.minutes < float("inf"):
        parser.error("--minutes must be 1 or more")

    seconds = 60 * args.minutes
    problems: list[str] = []
    schedule = faults.schedule(args.seed, seconds)
    folder = Path(tempfile.mkdtemp(prefix="byway-soak-"))
    try:
        peer = [sys.executable, "-m", "scripts.soak.on_peer", str(args.seed), str(seconds)]
        peer = [] if args.only == "byway" else isolation.wrap(peer)
        faults.prepare(folder)
        if args.only != "peer":
            print(f"byway, with {len(schedule)} faults", flush=True)
            goodput, problems = on_byway.run(folder, schedule, seconds)
            print(f"goodput of byway: {goodput:.1%}")
        if peer:
            print(f"multi-controller JAX, with {len(schedule)} faults", flush=True)
            problems += ["multi-controller JAX did not get through"] * bool(run(peer))
    except (ChaosError, BenchmarkError) as error:
        problems.append(str(error))
    if problems:
        print(f"the logs are in {folder}")
    else:
        shutil.rmtree(folder)
    print("; ".join(problems) or "passed")
    return 1 if problems else 0


def run(command: list[str]) -> int:
    """SIGTERM, unlike the kill of `subprocess.run`, lets the command end its own children."""
    with subprocess.Popen(command) as process:
        try:
            return process.wait()
        finally:
            process.terminate()


if __name__ == "__main__":
    # Unwinding stops the cluster and the script.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
