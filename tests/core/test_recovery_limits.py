"""Where recovery gives up and what it then says, and the memory that it may take."""

import contextlib
import signal
import subprocess
import sys

import byway
import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from harness import BYWAY, background, byway_run, code, eventually
from jax.experimental.colocated_python import colocated_python
from losses import await_snapshot, kill, on, recovery, recovery_lines, settle, workers
from test_user_code import PRELUDE, build_kernel

cloudpickle.register_pickle_by_value(sys.modules[__name__])

Lost = jax.errors.JaxRuntimeError
VALUES = np.arange(4, dtype=np.float32)
MIB = 1 << 20


@jax.jit
def noise(x):
    """XLA's own generator has a state in each process."""
    return x + jax.lax.rng_uniform(0.0, 1.0, x.shape)


def put_off_snapshots():
    """The next one is not due for some seconds while this is held."""
    return jnp.zeros(100 * MIB, jnp.uint8)


def read_noise_and_lose_a_worker():
    x = jax.device_put(VALUES, on(0, 1))
    float(noise(x).sum() + put_off_snapshots().size)
    unrelated = jax.device_put(VALUES, jax.devices()[0]) + 1
    await_snapshot()
    _ballast, drawn = put_off_snapshots(), noise(x)
    seen = float(drawn.sum())
    kill(1)
    return seen, drawn, unrelated


class TestExact:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def cluster(cls):
        with byway.start(2, memory_per_worker="128MiB", recovery_memory="16MiB") as cluster:
            yield cluster

    @pytest.fixture(autouse=True)
    def whole(self, cluster):
        settle()

    def test_a_replay_that_contradicts_what_was_read_gives_up(self):
        _, drawn, unrelated = read_noise_and_lose_a_worker()
        with pytest.raises(Lost, match="(?s)DATA_LOSS: worker 1.*another value.*--recovery loose"):
            np.asarray(drawn)
        assert np.array_equal(unrelated, VALUES + 1)

    def test_losing_both_copies_gives_up_and_the_next_loss_does_not(self):
        x = jax.device_put(VALUES, on(0, 1))
        await_snapshot()
        kill(0, 1)
        with pytest.raises(Lost, match="(?s)DATA_LOSS.*both copies"):
            np.asarray(x)
        x = jax.device_put(VALUES, on(0, 1)).block_until_ready()
        kill(0)
        assert np.array_equal(x, VALUES)

    def test_colocated_results_survive_and_its_state_never_starts_afresh_in_silence(self):
        @colocated_python
        def count(x):
            sys.calls = getattr(sys, "calls", 0) + 1
            return x + sys.calls

        zero = jax.device_put(np.int32(0), jax.devices()[1])
        count = count.specialize(out_specs_fn=lambda x: x)
        results = jax.block_until_ready([count(zero) for _ in range(2)])
        kill(1)
        assert [int(result) for result in results] == [1, 2]
        assert recovery_lines()[-1].endswith("next call of colocated Python there raises DATA_LOSS")
        # No call runs until the script has been told.
        unread, read = count(zero), count(zero)
        with pytest.raises(Lost, match="(?s)DATA_LOSS.*colocated Python may have kept state"):
            read.block_until_ready()
        assert int(count(zero)) == 1
        del unread

    def test_uploads_beyond_the_controllers_memory_are_mirrored_instead(self):
        batches = [np.full(6 * MIB // 4, number, np.float32) for number in range(3)]
        batches.append(np.ones(20 * MIB // 4, np.float32))
        arrays = jax.block_until_ready([jax.device_put(batch, on(0, 1)) for batch in batches])
        assert recovery()["logged_bytes"] <= 16 * MIB
        kill(1)
        assert all(map(np.array_equal, arrays, batches))

    def test_a_replay_does_not_pile_up_arrays_that_the_script_had_one_by_one(self):
        first, second = jax.devices()
        make, total = jax.jit(lambda k: jnp.full(8 * MIB, k)), jax.jit(jnp.sum)
        totals = []
        for number in range(12):
            large = jax.device_put(make(jax.device_put(number, first)), second)
            totals.append(total(large).block_until_ready())
            large.delete()
        kill(1)
        assert [int(one) for one in totals] == [8 * MIB * number for number in range(12)]

    def test_a_survivors_snapshot_waits_for_its_peer_and_not_for_the_controller(self):
        first, second = jax.devices()
        kept = jax.jit(lambda k: jnp.arange(5 * MIB) + k)(jax.device_put(0, first))
        await_snapshot()
        kill(1)
        settle()
        assert recovery()["protection"] == "worker"
        eventually(lambda: workers()[second.id]["snapshot_bytes"] >= kept.nbytes)
        kill(0)
        assert int(kept[-1]) == 5 * MIB - 1

    def test_a_snapshot_yields_to_a_script_that_needs_the_memory(self):
        step = jax.jit(lambda x: x + 1, donate_argnums=0)
        x = jax.jit(lambda: jnp.zeros(96 * MIB, jnp.uint8), out_shardings=on(0, 1, spec=None))()
        await_snapshot()
        assert recovery()["protection"] == "worker"
        assert int(step(x)[0]) == 1
        assert "need the memory of its snapshot" in recovery()["unprotected_because"]
        assert [worker["snapshot_bytes"] for worker in workers()] == [0, 0]
        y = jax.device_put(VALUES, on(0, 1)).block_until_ready()
        before = recovery_lines()
        kill(1)
        for _ in range(3):
            with pytest.raises(Lost, match="(?s)DATA_LOSS: worker 1.*has no snapshot"):
                np.asarray(y + 1)
            with contextlib.suppress(Lost):
                jax.device_put(VALUES, on(0, 1)).block_until_ready()
        assert len(recovery_lines()) == len(before) + 1
        eventually(lambda: recovery()["protection"] == "worker", 60)


def test_a_loose_replay_warns_and_goes_on(capfd):
    with byway.start(2, recovery="loose"):
        seen, drawn, _ = read_noise_and_lose_a_worker()
        assert float(drawn.sum()) != seen
        settle()
        eventually(lambda: "gave another value" in capfd.readouterr().err)


def test_a_kernel_with_a_side_effect_is_not_run_again(tmp_path):
    build_kernel(tmp_path)
    script = """
import time
call = jax.ffi.ffi_call("triple", jax.typeof(np.zeros(4, np.float32)), has_side_effect=True)
one = jax.device_put(x, jax.devices()[1])
call = jax.jit(call).lower(one).compile()
while byway.status()["clients"][0]["recovery"]["logged_ops"]:
    time.sleep(0.05)
ballast, tripled = jax.numpy.zeros(100 << 20, "uint8"), call(one).block_until_ready()
os.kill(byway.status()["workers"][1]["pid"], 9)
print(error(lambda: tripled + 1), one.tolist())
"""
    flags = ["--worker-import=kernels"]
    done = byway_run(["-c", PRELUDE + script], devices=1, flags=flags, cwd=tmp_path)
    assert "DATA_LOSS" in done.stdout and "a kernel with a side effect" in done.stdout
    assert done.stdout.endswith("[0.0, 1.0, 2.0, 3.0]\n")


WAITER = """
    import jax, numpy as np
    x = jax.device_put(np.arange(3), jax.devices()[1]).block_until_ready()
    print("ready", flush=True)
    input()
    for _ in range(3):
        try:
            print("waiting", flush=True)
            print(np.asarray(x + 1), flush=True)
        except BaseException as error:
            print(type(error).__name__, " ".join(str(error).split()), flush=True)
"""


@pytest.fixture
def abandoned(request):
    """A script whose hand-started worker is gone, and how its cluster is doing."""
    command = [BYWAY, "controller", "--listen=127.0.0.1:0", "--workers=2", *request.param]
    with background(command, stderr=subprocess.PIPE) as controller:
        address = eventually(lambda: listening_address(controller))
        join = [BYWAY, "worker", f"--join={address}"]
        with (
            background([*join, "--slot=0"]),
            background([*join, "--slot=1"]) as victim,
            background(
                [BYWAY, "run", f"--connect={address}", sys.executable, *code(WAITER)]
            ) as script,
        ):
            assert script.stdout.readline() == "ready\n"
            victim.kill()
            eventually(lambda: byway.status(address)["failures"])
            print(file=script.stdin, flush=True)
            assert script.stdout.readline() == "waiting\n"
            yield script, lambda: byway.status(address)


def listening_address(controller):
    sockets = psutil.Process(controller.pid).net_connections()
    return next((f"127.0.0.1:{s.laddr.port}" for s in sockets if s.status == "LISTEN"), None)


@pytest.mark.parametrize("abandoned", [["--recovery-timeout=2"]], indirect=True)
def test_a_replacement_that_does_not_come_is_given_up(abandoned):
    lines = abandoned[0].communicate()[0].splitlines()[::2]
    assert len(lines) == 3
    for line in lines:
        assert "DATA_LOSS: worker 1" in line and "not back within 2 s (--recovery-timeout)" in line


@pytest.mark.parametrize("abandoned", [["--recovery-timeout=600"]], indirect=True)
def test_ctrl_c_ends_the_wait_and_a_second_gives_up(abandoned):
    script, status = abandoned
    for logged in (2, 4):
        eventually(lambda n=logged: status()["clients"][0]["recovery"]["logged_ops"] > n)
        script.send_signal(signal.SIGINT)
        assert script.stdout.readline().startswith("KeyboardInterrupt")
        assert script.stdout.readline() == "waiting\n"
    assert "Ctrl-C ended the wait" in script.stdout.readline()
