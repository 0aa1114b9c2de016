"""What reductions do on a cluster: traffic, overlap, timeouts and lost groups."""

import contextlib
import os
import re
import signal

import byway
import jax
import numpy as np
import psutil
import pytest
from byway.collectives import Hints, ReductionToOneDevice, all_reduce
from harness import ROOT, byway_run, eventually

increment = jax.jit(lambda x: x + 1)


@pytest.fixture(scope="module")
def cluster():
    with byway.start(workers=4, heartbeat_timeout=200, recovery="off") as started:
        yield started


@pytest.fixture
def ones(cluster):
    """An array on each worker, all of which are up and have compiled `increment`."""
    eventually(lambda: all(worker["state"] == "up" for worker in cluster.status()["workers"]), 90)
    zeros = [jax.device_put(np.zeros(1 << 16, np.float32), device) for device in jax.devices()]
    return jax.block_until_ready([increment(x) for x in zeros])


@contextlib.contextmanager
def frozen(cluster, worker, then=signal.SIGCONT):
    pid = cluster.status()["workers"][worker]["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        yield
    finally:
        os.kill(pid, then)


def sent_by(cluster, call):
    """The bytes that each worker sends for a call."""
    before = cluster.status()["workers"]
    jax.block_until_ready(call())
    after = cluster.status()["workers"]
    return [
        new["collectives"]["sent_bytes"] - old["collectives"]["sent_bytes"]
        for old, new in zip(before, after, strict=True)
    ]


def values(arrays):
    return [np.unique(np.asarray(array)).item() for array in arrays]


@pytest.mark.parametrize("groups", [2, 3, 4])
def test_a_worker_sends_less_than_twice_its_data(cluster, ones, groups):
    sent = sent_by(cluster, lambda: all_reduce(ones[:groups], "sum"))[:groups]
    assert sent == pytest.approx([2 * ones[0].nbytes * (groups - 1) / groups] * groups, rel=0.05)


@pytest.mark.parametrize("function", [None, sum])
def test_reduce_to_device_is_where_the_terms_go(cluster, ones, function):
    ops, size = ReductionToOneDevice(jax.devices()[3], function), ones[0].nbytes
    assert sent_by(cluster, lambda: ops.reduce("sum", ones[:2], ones[2])) == [size, size, 0, size]


@pytest.mark.parametrize("function", ["all_reduce", "batch_reduce"])
def test_a_pack_waits_only_for_its_own_leaves(cluster, ones, function):
    def reduce(late):
        if function == "all_reduce":
            return all_reduce([[ones[0]] * 2, [ones[1], late]], "sum", Hints(1))[0]
        pairs = [(ones[:2], ones[0]), ([ones[0], late], ones[0])]
        return ReductionToOneDevice().batch_reduce("sum", pairs, Hints(1))

    with frozen(cluster, 3):
        early, late = reduce(jax.device_put(increment(ones[3]), jax.devices()[1]))
        assert values([early, increment(ones[0])]) == [2, 2]
        assert not late.is_ready()
    assert values([late]) == [3]


def test_an_input_that_is_donated_meanwhile_keeps_its_value(ones):
    in_place = jax.jit(lambda x: x + 1, donate_argnums=0)
    xs = [jax.device_put(np.zeros(256, np.int32), device) for device in jax.devices()[::2]]
    sums = []
    for _ in range(200):
        xs = [in_place(x) for x in xs]
        sums.append(all_reduce(xs, "sum")[0])
    for step, total in enumerate(sums, 1):
        np.testing.assert_array_equal(total, step * len(xs))


def test_more_packs_than_a_session_may_have_unfinished(ones):
    trees = [[jax.device_put(np.float32(1), x.sharding)] * 1100 for x in ones[:2]]
    sums = jax.block_until_ready(all_reduce(trees, "sum", Hints(1)))
    assert values([sums[0][0], sums[1][-1]]) == [2, 2]


def test_arrays_outside_the_cluster_are_refused(ones):
    local = jax.device_put(np.asarray(ones[0]), byway.local_cpu())
    with pytest.raises(ValueError, match="group 0 and group 1 are not on the same cluster"):
        all_reduce([ones[0], local], "sum")


@pytest.mark.parametrize("is_input_ready", [False, True])
def test_timeout_names_the_group_and_fails_that_call_alone(cluster, ones, is_input_ready):
    with frozen(cluster, 3):
        groups = [ones[0], ones[3] if is_input_ready else increment(ones[3]), ones[1]]
        hasty = all_reduce(groups, "sum", Hints(timeout_seconds=0.2))
        patient = all_reduce(groups, "sum", Hints(timeout_seconds=250))
        with pytest.raises(jax.errors.JaxRuntimeError, match="timed out after 0.2 s.*group 1"):
            increment(hasty[0]).block_until_ready()
        assert values(all_reduce(groups[::2], "sum")) == [2, 2]
    assert values(patient) == values(all_reduce(groups, "sum")) == [3 if is_input_ready else 4] * 3


def test_lost_group_is_named_and_the_others_carry_on(cluster, ones):
    groups = [ones[0], ones[3], ones[1]]
    with frozen(cluster, 3, then=signal.SIGKILL):
        during = all_reduce(groups, "sum")
        waiting = all_reduce([ones[0], increment(ones[3]), ones[1]], "mean")
        chained = all_reduce(during[::2], "sum")
        custom = ReductionToOneDevice(accumulation_fn=sum).reduce("sum", groups, groups)
        unrelated = all_reduce(ones[:3], "sum")
    eventually(lambda: cluster.status()["failures"])
    for results in during, waiting, chained, custom, all_reduce(groups, "sum"):
        with pytest.raises(jax.errors.JaxRuntimeError) as caught:
            results[0].block_until_ready()
        assert re.match(r"DATA_LOSS: \w*reduce lost group 1: worker 3 ", str(caught.value))
    assert values(unrelated) == [3] * 3
    assert values(all_reduce(groups[::2], "sum")) == [2] * 2


def test_replacement_of_a_lost_worker_takes_part(ones):
    assert values(all_reduce(ones, "sum")) == [4] * 4


def test_diloco_learns_and_carries_on_through_a_lost_worker(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("The quick brown fox jumps over the lazy dog.\n" * 20)
    options = ["--text", text, "--rounds=4", "--inner-steps=6", "--lose-slice-in=2"]
    output = byway_run([ROOT / "examples/diloco.py", *options], 3, 1, flags=["--slices=3"]).stdout
    rounds = re.findall(r"loss ([\d.]+) on (\d) slices", output)
    assert [slices for _, slices in rounds] == ["3"] * 4
    assert "killing a worker of slice 2" in output
    losses = [float(loss) for loss, _ in rounds]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] / 2
