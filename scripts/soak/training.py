"""The script that runs on byway. It has no checkpoints and knows nothing of faults."""

import argparse
import sys
from pathlib import Path

from .model import Training


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=sys.maxsize)
    parser.add_argument("--stop-file", type=Path, help="end as soon as this exists")
    args = parser.parse_args()

    training = Training()
    for number in range(1, args.steps + 1):
        training.step(number)
        if args.stop_file and args.stop_file.exists():
            break
    training.read_losses()
    print("final", number, training.digest())


if __name__ == "__main__":
    main()
