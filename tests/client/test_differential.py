"""Random programs give the same values, dtypes and effects on byway as natively.

`SEEDS=FIRST..LAST` picks other programs.
"""

import json
import os

from harness import ROOT, byway_run, native_run

PROGRAMS = ROOT / "tests/support/random_programs.py"
SEEDS = os.environ.get("SEEDS", "0..72").split("..")


def observations(run, folder, before=(), **options):
    """What each program has seen, by its seed, and the files that are there after the script."""
    folder.mkdir()
    done = run([*before, PROGRAMS, folder, *SEEDS], **options)
    seen = dict(map(json.loads, done.stdout.splitlines()))
    return seen | {"files": sorted(path.name for path in folder.iterdir())}


def test_random_programs_observe_what_they_do_natively(tmp_path):
    native = observations(native_run, tmp_path / "native")
    assert native["preemption"] == [[True, True]] + [[False, False]] * 3
    assert len(native["files"]) == 12 and native["fork"][0] == 2
    own = observations(byway_run, tmp_path / "byway")
    for program, seen in native.items():
        assert own[program] == seen, program
