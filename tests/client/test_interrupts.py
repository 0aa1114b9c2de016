"""Ctrl-C in a script. The worker is frozen, so no wait can end by itself."""

import os
import signal
import subprocess
import time

import pytest
from harness import background, byway_up, code, eventually

# Runs each line of stdin, and says how it ended.
SCRIPT = """
    import pathlib, signal, sys, time
    import jax, jax.numpy as jnp, numpy as np
    from jax.experimental.colocated_python import colocated_python
    from byway._patches import interrupts
    step = jax.jit(lambda x: x + 1)
    kept = step(jnp.zeros(3)).block_until_ready()
    step(kept).block_until_ready()

    def run_ahead(path, steps=10**9):
        global y, taken
        y = kept
        for taken in range(1, steps + 1):
            y = step(y)
            pathlib.Path(path).write_text(str(taken))

    # Python overlooks a signal that comes just before a sleep, until that has ended.
    def idle():
        while True:
            time.sleep(0.01)

    def remotely(function):
        return colocated_python(function).specialize(out_specs_fn=lambda x: x)(kept)

    def spin(path):
        def spin(x):
            try:
                while True:
                    pathlib.Path(path).touch()
                    time.sleep(0.01)
            except KeyboardInterrupt:
                pathlib.Path(path).unlink()
                raise
        return remotely(spin).block_until_ready()

    for line in sys.stdin:
        try:
            print("begun", flush=True)
            print(eval(line), flush=True)
        except BaseException as error:
            print(type(error).__name__, str(error)[:9], flush=True)
"""


class Script:
    def __init__(self, up, process):
        self.up, self.process = up, process

    def begin(self, line):
        print(line, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "begun\n"

    def finish(self):
        return self.process.stdout.readline().strip()

    def run(self, line):
        self.begin(line)
        return self.finish()

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        return self.finish()

    def interrupt_again(self, wait):
        """The line on stderr shows that the first Ctrl-C has marked the queue."""
        said = next(line for line in self.process.stderr if line.startswith("byway:"))
        assert "Press Ctrl-C again to drop" in said
        self.begin(wait)
        return self.interrupt()

    def queued(self):
        return self.up.status()["clients"][0]["queued"]

    def tell_worker(self, number):
        os.kill(self.up.status()["workers"][0]["pid"], number)


@pytest.fixture(scope="module")
def up():
    with byway_up(workers=1, devices=1, flags=["--heartbeat-timeout=600"]) as up:
        yield up


@pytest.fixture
def script(up):
    eventually(lambda: not up.status()["clients"])
    with background(up.command(code(SCRIPT)), stderr=subprocess.PIPE) as process:
        script = Script(up, process)
        assert script.run("kept") == "[1. 1. 1.]"
        yield script


@pytest.fixture
def frozen(script):
    script.tell_worker(signal.SIGSTOP)
    yield script
    script.tell_worker(signal.SIGCONT)
    assert script.run("step(kept)") == "[2. 2. 2.]"


@pytest.mark.parametrize("wait", ["jax.block_until_ready", "np.asarray"])
def test_a_wait_ends_and_the_step_that_is_under_way_keeps_its_result(frozen, wait):
    frozen.begin(f"{wait}(y := step(kept))")
    eventually(frozen.queued)
    assert frozen.interrupt() == "KeyboardInterrupt"
    frozen.tell_worker(signal.SIGCONT)
    assert frozen.run("y") == "[2. 2. 2.]"


def test_a_second_ctrl_c_gives_up_that_step_too(frozen):
    frozen.begin("(y := step(kept)).block_until_ready()")
    eventually(frozen.queued)
    assert frozen.interrupt() == "KeyboardInterrupt"
    assert frozen.interrupt_again("y.block_until_ready()") == "KeyboardInterrupt"
    assert frozen.run("y.block_until_ready()") == "JaxRuntimeError CANCELLED"


def test_the_wait_for_a_compiler_ends(frozen):
    def requested():
        return frozen.up.status()["controller"]["programs"]["requested"]

    before = requested()
    frozen.begin("jax.jit(lambda x: x * 7 - 5)(kept)")
    eventually(lambda: requested() > before)
    assert frozen.interrupt() == "KeyboardInterrupt"
    frozen.tell_worker(signal.SIGCONT)
    assert frozen.run("jax.jit(lambda x: x * 7 - 5)(kept)") == "[2. 2. 2.]"


def test_the_wait_for_effects_ends_and_later_ones_work(script):
    script.run("(say := jax.jit(lambda x: jax.debug.callback(lambda: None) or x))(kept)")
    script.run("jax.effects_barrier()")
    script.tell_worker(signal.SIGSTOP)
    script.begin("[say(kept) for _ in range(20)] and jax.effects_barrier()")
    eventually(lambda: script.queued() >= 20)
    assert script.interrupt() == "KeyboardInterrupt"
    assert script.interrupt_again("jax.effects_barrier()") == "KeyboardInterrupt"
    script.tell_worker(signal.SIGCONT)
    assert script.run("say(kept), jax.effects_barrier()").endswith("None)")


def hold_back(script, progress):
    def is_held_back():
        before = progress.read_text()
        time.sleep(0.5)
        return progress.read_text() == before

    script.begin(f"run_ahead('{progress}')")
    eventually(lambda: script.queued() >= 32 and is_held_back(), seconds=120)
    return script.queued()


def test_a_loop_that_is_held_back_ends_and_keeps_all_its_steps(frozen, tmp_path):
    ahead = hold_back(frozen, tmp_path / "progress")
    assert frozen.interrupt() == "KeyboardInterrupt"
    assert ahead <= 1100
    frozen.tell_worker(signal.SIGCONT)
    # As natively, a call that is interrupted does not return.
    assert frozen.run("int(y[0]) - 1 - taken") in ("0", "-1")


def test_a_second_ctrl_c_drops_that_loops_steps(frozen, tmp_path):
    hold_back(frozen, tmp_path / "progress")
    assert frozen.interrupt() == "KeyboardInterrupt"
    assert frozen.interrupt_again("y.block_until_ready()") == "KeyboardInterrupt"
    assert frozen.run("y.block_until_ready()") == "JaxRuntimeError CANCELLED"
    assert frozen.queued() <= 300


def test_ctrl_c_after_the_queue_has_drained_is_a_first_one_again(frozen):
    for _ in range(2):
        frozen.tell_worker(signal.SIGSTOP)
        frozen.begin("(y := step(kept)).block_until_ready()")
        eventually(frozen.queued)
        assert frozen.interrupt() == "KeyboardInterrupt"
        frozen.tell_worker(signal.SIGCONT)
        assert frozen.run("y") == "[2. 2. 2.]"
        eventually(lambda: frozen.run("interrupts.is_pending()") == "False")


def test_only_a_second_ctrl_c_interrupts_colocated_code(script, tmp_path):
    script.begin(f"spin('{tmp_path}/spinning')")
    eventually((tmp_path / "spinning").exists)
    assert script.interrupt() == "KeyboardInterrupt"
    touched = (tmp_path / "spinning").stat().st_mtime
    eventually(lambda: (tmp_path / "spinning").stat().st_mtime > touched + 0.5)
    assert script.interrupt_again("idle()") == "KeyboardInterrupt"
    eventually(lambda: not (tmp_path / "spinning").exists())


def test_dropped_colocated_code_holds_up_no_later_call(script):
    script.begin("remotely(lambda x: time.sleep(600) or x).block_until_ready()")
    eventually(script.queued)
    assert script.interrupt() == "KeyboardInterrupt"
    assert script.interrupt_again("idle()") == "KeyboardInterrupt"
    assert script.run("remotely(lambda x: x * 3)") == "[3. 3. 3.]"


def test_ctrl_c_keeps_a_save_and_the_steps_before_it(frozen, tmp_path):
    frozen.tell_worker(signal.SIGCONT)
    frozen.run("(saver := __import__('orbax.checkpoint').checkpoint.StandardCheckpointer())")
    frozen.tell_worker(signal.SIGSTOP)
    frozen.run(f"run_ahead('{tmp_path}/progress', 20) or saver.save('{tmp_path}/c', {{'y': y}})")
    frozen.begin("idle()")
    assert frozen.interrupt() == "KeyboardInterrupt"
    frozen.tell_worker(signal.SIGCONT)
    restored = f"saver.wait_until_finished() or saver.restore('{tmp_path}/c', {{'y': y}})['y']"
    assert frozen.run(restored) == "[21. 21. 21.]"


def test_a_handler_may_use_jax_while_its_loop_is_held_back(frozen, tmp_path):
    frozen.run("signal.signal(signal.SIGINT, lambda *_: sys.exit(int(step(kept)[0])))")
    hold_back(frozen, tmp_path / "progress")
    frozen.process.send_signal(signal.SIGINT)
    time.sleep(0.5)
    frozen.tell_worker(signal.SIGCONT)
    assert frozen.finish() == "SystemExit 2"


def test_a_script_with_a_handler_of_its_own_keeps_its_work(frozen, tmp_path):
    frozen.run("(old := signal.signal(signal.SIGINT, lambda *_: sys.exit(7)))")
    frozen.begin(f"run_ahead('{tmp_path}/progress', 30) or np.asarray(y)")
    eventually(lambda: frozen.queued() >= 30)
    assert frozen.interrupt() == "SystemExit 7"
    frozen.begin("np.asarray(y)")
    assert frozen.interrupt() == "SystemExit 7"
    frozen.tell_worker(signal.SIGCONT)
    assert frozen.run("y") == "[31. 31. 31.]"
    frozen.run("signal.signal(signal.SIGINT, old)")
