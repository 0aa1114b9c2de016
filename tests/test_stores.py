"""Runs the quick tests of object stores where no metadata service can be reached."""

import sys

import pytest
from harness import ROOT, run

from benchmarks import isolation
from benchmarks.contest import BenchmarkError


def test_a_simulated_s3():
    try:
        command = isolation.wrap([sys.executable, "-m", "pytest", "tests/isolated/on_s3.py"])
    except BenchmarkError as error:
        pytest.skip(str(error))
    run(command, timeout=280, cwd=ROOT)
