"""Runs a sample of JAX's own tests natively and through byway, and lists the differences."""

import argparse
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from sampler import read_log

CORE = (
    "array pjit shard_map api lax_numpy lax_numpy_indexing linalg layout memories export "
    "jaxpr_effects debugging_primitives python_callback mutable_array colocated_python"
)
WORKERS, DEVICES_PER_WORKER = 2, 4
SECONDS_PER_TEST = 120
FILES_PER_PROCESS = 20
REQUIRED_SHARE = 0.99


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", type=Path, help="the tests folder of a jax-ml/jax checkout")
    parser.add_argument("--files", nargs="+", metavar="NAME", default=CORE.split())
    parser.add_argument("--others", action="store_true", help="all files but the default ones")
    parser.add_argument("--per-file", type=int, default=450, help="tests from each file; 0 is all")
    parser.add_argument("--logs", type=Path, default=Path("build/conformance"))
    parser.add_argument("--resume", action="store_true", help="keep the outcomes in --logs")
    args = parser.parse_args()
    tests = args.tests.expanduser().resolve()
    tests = tests / "tests" if (tests / "tests").is_dir() else tests
    names = (name.removesuffix(".py").removesuffix("_test") for name in args.files)
    files = [tests / f"{name}_test.py" for name in names]
    if missing := [file for file in files if not file.is_file()]:
        parser.error(f"there is no {missing[0]}")
    if args.others:
        files = sorted(set(tests.glob("*_test.py")) - set(files))

    args.logs.mkdir(parents=True, exist_ok=True)
    cluster = [f"--workers={WORKERS}", f"--devices-per-worker={DEVICES_PER_WORKER}"]
    sides = {"byway": [sys.executable, "-m", "byway", "run", *cluster, "--"], "native": []}
    outcomes = {}
    for side, launcher in sides.items():
        log = args.logs.resolve() / f"{side}.jsonl"
        if not args.resume:
            log.unlink(missing_ok=True)
        for start in range(0, len(files), FILES_PER_PROCESS):
            run(launcher, files[start : start + FILES_PER_PROCESS], args.per_file, log)
            print(f"{side}: {len(read_log(log))} tests run", file=sys.stderr)
        wanted = {file.name for file in files}
        outcomes[side] = {k: v for k, v in read_log(log).items() if k.split("::")[0] in wanted}
    return report(outcomes["native"], outcomes["byway"])


def run(launcher: list[str], files: list[Path], per_file: int, log: Path) -> None:
    """Runs these files' samples, in a new process after each test that ends one."""
    paths = [str(Path(__file__).parent.resolve()), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "SAMPLE_LOG": str(log),
        "SAMPLE_PER_FILE": str(per_file),
        "JAX_PLATFORMS": "cpu",
        # Its threads spin while they wait, so that small factorisations crawl on a busy machine.
        "OPENBLAS_NUM_THREADS": "1",
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={WORKERS * DEVICES_PER_WORKER}",
    }
    # The checkout's own `jax` folder must not hide the installed one.
    pytest = [sys.executable, "-P", "-m", "pytest", "-q", "-psampler", "-pno:cacheprovider"]
    pytest += ["--import-mode=importlib", "--noconftest", f"-c{os.devnull}", "--tb=short"]
    pytest += [f"--rootdir={files[0].parent}", "--continue-on-collection-errors"]
    pytest += [f"--timeout={SECONDS_PER_TEST}", "--timeout-method=thread"]
    while True:
        before = read_log(log)
        with log.with_suffix(".txt").open("a") as output:
            command = [*launcher, *pytest, *map(str, files)]
            subprocess.run(command, env=environment, stdout=output, stderr=output, check=False)
        after = read_log(log)
        if all(after[name][0] != "died" for name in after.keys() - before.keys()):
            return


def report(native: dict[str, tuple[str, str]], byway: dict[str, tuple[str, str]]) -> int:
    passing = [name for name, (outcome, _) in native.items() if outcome == "passed"]
    results = {name: byway.get(name, ("missing", "it did not run")) for name in passing}
    for name, (outcome, reason) in results.items():
        if outcome != "passed":
            print(f"{outcome}: {name}\n    {' '.join(reason.split())[:300]}")
    counts = Counter(outcome for outcome, _ in results.values())
    share = counts["passed"] / max(len(passing), 1)
    print(f"\n{len(native)} tests sampled, of which {len(passing)} pass natively")
    print(f"through byway: {dict(counts)}, so {share:.2%} pass")
    return 0 if share >= REQUIRED_SHARE and not counts["died"] else 1


if __name__ == "__main__":
    sys.exit(main())
