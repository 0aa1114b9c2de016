"""The differential test notices each required patch that is missing. `make test-patches`."""

import subprocess

import pytest
from byway._patches import PATCHES
from harness import byway_run, code, native_run
from test_differential import observations

# Takes a patch, or one of its names, off the list, and runs the script that follows.
WITHOUT = """
    import runpy, sys
    from byway import _after_import
    unwanted = sys.argv[1]
    for calls in _after_import._waiting.values():
        calls[:] = [call for call in calls if call.args[0].module != unwanted]
        for call in calls:
            call.args[0].wraps.pop(unwanted, None)
    del sys.argv[:2]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""

REQUIRED = [patch.module for patch in PATCHES if patch.is_required]
ROUTES_OF_UPLOADS = next(list(patch.wraps) for patch in PATCHES if patch.module == "uploads")


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return observations(native_run, tmp_path_factory.mktemp("native") / "files")


def without(unwanted, folder):
    """A script that hangs has observed nothing."""
    before = [*code(WITHOUT), unwanted]
    try:
        return observations(byway_run, folder / "files", before, check=False, timeout=150)
    except subprocess.TimeoutExpired:
        print(f"without {unwanted}, the script hangs")
        return {}


def test_nothing_differs_with_all_patches(native, tmp_path):
    assert without("nothing", tmp_path) == native


@pytest.mark.parametrize("unwanted", REQUIRED + ROUTES_OF_UPLOADS)
def test_something_differs_without(native, unwanted, tmp_path):
    own = without(unwanted, tmp_path)
    differing = [program for program in native if own.get(program) != native[program]]
    print(f"without {unwanted}, {len(differing)} of {len(native)} differ: {differing[:5]}")
    assert differing
