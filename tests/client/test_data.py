"""`byway.data`: loaders that run on the workers."""

import json
import os
import re
import signal
import sys
import threading

import jax
import numpy as np
import pytest
from byway.data import LoaderError, WorkerIterator
from harness import BYWAY, ROOT, eventually, run
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P


def numbered(index, count):
    """Row `r` of batch `b` holds `8 * b + r`."""
    for batch in range(4):
        rows = np.arange(8 * batch, 8 * batch + 8).reshape(count, -1)[index]
        yield {"rows": rows, "wide": np.repeat(rows[:, None], 4, axis=1) / 2}


@pytest.fixture
def rows(mesh):
    return NamedSharding(mesh, P(("w", "d")))


@pytest.mark.parametrize(
    ("spec", "count"), [(P(("w", "d")), 2), (P("w", "d"), 2), (P("d", "w"), 1)]
)
def test_each_worker_reads_the_rows_of_its_devices(mesh, spec, count):
    sharding = NamedSharding(mesh, spec)
    iterator = WorkerIterator(numbered, sharding)
    batches = list(iterator)
    assert iterator.shard_count == count
    assert np.concatenate([batch["rows"] for batch in batches]).tolist() == list(range(32))
    for batch in batches:
        assert batch["wide"].sharding == sharding
        assert (batch["rows"].dtype, batch["wide"].dtype) == (np.int32, np.float32)
        assert np.array_equal(np.asarray(batch["wide"]).T * 2, [batch["rows"]] * 4)


def test_a_loader_without_a_state_is_read_up_to_a_position(rows):
    first, second = WorkerIterator(numbered, rows), WorkerIterator(numbered, rows)
    next(first), next(first)
    second.set_state(json.loads(json.dumps(first.get_state())))
    assert [int(batch["rows"][0]) for batch in second] == [16, 24]
    jax.clear_caches()
    assert [int(batch["rows"][0]) for batch in first] == [16, 24]
    with pytest.raises(ValueError, match="2 shards of the data, and this sharding takes 1"):
        WorkerIterator(numbered, rows.update(spec=P())).set_state(first.get_state())


def test_a_loader_reads_ahead_and_ends_with_its_iterator(rows, tmp_path):
    def endless(index, count):
        try:
            for number in range(1 << 30):
                (tmp_path / f"{index}-{number}").touch()
                yield np.zeros(2)
        finally:
            (tmp_path / f"{index}-closed").touch()

    with WorkerIterator(endless, rows, prefetch=3) as batches:
        next(batches)
        eventually((tmp_path / "1-4").exists)
    eventually((tmp_path / "1-closed").exists)
    assert not (tmp_path / "1-6").exists()


def test_a_loader_that_goes_wrong_on_one_worker_is_named(rows):
    def second_batch(make):
        def loader(index, count):
            yield np.zeros(2)
            yield from make() if index == 1 else [np.zeros(2)]

        return loader

    def fail():
        raise OSError("no such shard")

    lock = threading.Lock()
    for make, kind, cause in [
        (fail, jax.errors.JaxRuntimeError, "(?s)worker 1: OSError: no such shard.*in fail"),
        (list, LoaderError, "the loader on worker 1 ended after 1 batches"),
        (lambda: [np.zeros(4)], LoaderError, r"float32\[8\] by the loader on worker 1"),
        (lambda: [np.zeros(3)], jax.errors.JaxRuntimeError, r"worker 1.*shape \(3,\) into 2"),
        (lambda: [["text"]], jax.errors.JaxRuntimeError, "worker 1.*arrays of numbers"),
        (lambda: [lock], TypeError, "to workers 0, 1: cannot pickle '_thread.lock'"),
    ]:
        with pytest.raises(kind, match=cause):
            list(WorkerIterator(second_batch(make), rows))
    assert len(list(WorkerIterator(second_batch(list), rows, stop_at_shortest=True))) == 1


def test_the_position_survives_a_workers_replacement(cluster, rows):
    batches = WorkerIterator(numbered, rows)
    assert next(batches)["rows"][0] == 0
    victim = cluster.status()["workers"][1]["pid"]
    os.kill(victim, signal.SIGKILL)
    eventually(
        lambda: (w := cluster.status()["workers"][1])["pid"] != victim and w["state"] == "up"
    )
    assert [int(batch["rows"][-1]) for batch in batches] == [15, 23, 31]


def test_a_run_fed_by_grain_loses_a_worker_and_sees_each_example_once(cluster):
    before = cluster.status()["controller"]["relayed_bytes"]
    incarnation = cluster.status()["workers"][-1]["incarnation"]
    script = [sys.executable, ROOT / "examples/grain_loading.py", "--kill-at=20"]
    printed = run([BYWAY, "run", "--connect", cluster.address, *script], timeout=280).stdout
    assert "killing the last worker at step 20" in printed
    assert cluster.status()["workers"][-1]["incarnation"] > incarnation
    assert "2048 of 2048 examples were seen exactly once" in printed
    assert re.findall(r"step (\d+): loss", printed) == [str(step) for step in range(32)]
    one_batch = 64 * 1024 * 4
    assert cluster.status()["controller"]["relayed_bytes"] - before < one_batch
