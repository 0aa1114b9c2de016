"""Runs another program with its client's threads started as the byway package starts them."""

import runpy
import sys

import jax
from byway._patches import flusher

if __name__ == "__main__":
    flusher.with_slack(jax.devices)
    runpy.run_module(f"benchmarks.programs.{sys.argv.pop()}", run_name="__main__")
