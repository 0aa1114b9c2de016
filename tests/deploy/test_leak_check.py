"""The check for growth in `make chaos` and `make soak`, on a real worker."""

import mmap
import os

import byway
import jax
import numpy as np
from chaos import leaks


def footprint(pid):
    return leaks.footprints({"process": pid})["process"]


def test_a_workers_arrays_count_and_its_first_compilation_does_not(cluster):
    pid, device = byway.status()["workers"][1]["pid"], jax.devices()[-1]
    x = jax.device_put(np.ones((64, 64), np.float32), device).block_until_ready()
    early = footprint(pid)

    # A constant that no cache has seen.
    jax.jit(lambda x: x @ x + os.getpid())(x).block_until_ready()
    compiled = footprint(pid)
    assert leaks.report("worker 1", early, compiled) == []

    held = jax.device_put(np.ones(64 << 20, np.uint8), device).block_until_ready()
    assert leaks.report("worker 1", compiled, footprint(pid)) == ["worker 1 has grown in MiB"]
    held.delete()


def test_a_mapped_file_counts(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(bytes(64 << 20))
    early = footprint(os.getpid())
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        assert mapped.find(b"x") == -1
        assert leaks.report("it", early, footprint(os.getpid())) == ["it has grown in MiB"]
