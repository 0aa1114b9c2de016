"""Runs the quick tests of object stores where no metadata service can be reached."""

import sys

import pytest
from harness import ROOT, run

from benchmarks import isolation
from benchmarks.contest import BenchmarkError


@pytest.mark.parametrize("name", ["on_s3", "orbax_on_s3", "credentials"])
def test_in_a_network_namespace(name):
    try:
        command = isolation.wrap(
            [sys.executable, "-m", "pytest", f"tests/support/isolated/{name}.py"]
        )
    except BenchmarkError as error:
        pytest.skip(str(error))
    run(command, timeout=280, cwd=ROOT)
