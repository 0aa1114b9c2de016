"""Kill and freeze real workers at random moments of a real training run."""

import argparse
import random
import signal
import sys

from . import recovery_off, recovery_on

FAULTS = {"exact": 200, "loose": 200, "off": 100}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.chaos", description=__doc__)
    add = parser.add_argument
    add("--recovery", choices=FAULTS, default="exact", help="with off, the script recovers itself")
    add("--faults", type=int, help="how many (default: 200, or 100 with --recovery off)")
    add("--freezes", type=float, default=0.1, help="the share that are freezes")
    add("--seed", type=int, default=0)
    add("--team-size", type=int, help="3 has worker 0 lead the others")
    args = parser.parse_args()
    count = FAULTS[args.recovery] if args.faults is None else args.faults
    if count < 1 or not 0 <= args.freezes <= 1:
        parser.error("--faults must be 1 or more, and --freezes from 0 to 1")

    chance, frozen = random.Random(args.seed), round(count * args.freezes)
    kinds = [signal.SIGSTOP] * frozen + [signal.SIGKILL] * (count - frozen)
    chance.shuffle(kinds)
    if args.recovery == "off":
        problems = recovery_off.run(kinds, chance, args.team_size)
    else:
        problems = recovery_on.run(kinds, chance, args.team_size, args.recovery)
    print(f"{count} faults: {'; '.join(problems) or 'passed'}")
    return 1 if problems else 0


if __name__ == "__main__":
    # Unwinding stops the cluster and the script.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
