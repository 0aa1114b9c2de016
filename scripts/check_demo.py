"""Run the demo under byway, then on four native CPU devices, and compare every step's loss.

Under byway a worker is killed half way through, as in `make demo`. Arguments are passed on to
examples/train_lm.py.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

DEMO = Path(__file__).resolve().parent.parent / "examples" / "train_lm.py"
BYWAY = Path(sys.executable).with_name("byway")
TOLERANCE = 1e-3
NATIVE = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=4"}


def main() -> None:
    if not BYWAY.exists():
        sys.exit(f"error: byway is not installed beside {sys.executable}")
    demo = [sys.executable, str(DEMO), *sys.argv[1:], "--losses"]
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "byway.json"), Path(folder, "native.json")

        print("Training under byway, on two workers of two devices each\n", flush=True)
        cluster = [str(BYWAY), "run", "--workers", "2", "--devices-per-worker", "2", "--"]
        if code := subprocess.call([*cluster, *demo, str(ours), "--kill-worker"]):
            sys.exit(f"error: the demo ended with status {code} under byway")
        if not ours.exists():
            sys.exit("error: the demo wrote no losses to compare")

        print("\nTraining again on four native CPU devices, to compare\n", flush=True)
        env = os.environ | NATIVE
        if code := subprocess.call([*demo, str(theirs)], env=env, stdout=subprocess.DEVNULL):
            sys.exit(f"error: the demo ended with status {code} on native JAX")

        compare(json.loads(ours.read_text()), json.loads(theirs.read_text()))


def compare(ours: list[float], native: list[float]) -> None:
    if len(ours) != len(native):
        sys.exit(f"error: {len(ours)} losses under byway, but {len(native)} on native JAX")
    differences = np.abs(np.subtract(ours, native)) / np.maximum(np.abs(native), 1e-30)
    # argmax picks a NaN if there is one, and the comparison below then fails.
    worst = int(differences.argmax())
    print(
        f"\nlargest relative difference over {len(ours)} losses: "
        f"{differences[worst]:.1e}, at step {worst + 1} (limit {TOLERANCE:.0e})"
    )
    if not differences[worst] <= TOLERANCE:
        sys.exit(f"error: the loss was {ours[worst]} under byway, but {native[worst]} natively")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
