"""A script that ends finishes the work that it has started."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
from harness import background, byway_run, byway_up, code, eventually, run

PRELUDE = """
    import pathlib, sys, threading, time
    import jax, jax.numpy as jnp, numpy as np
    from jax.experimental.colocated_python import colocated_python
    folder, x = pathlib.Path(sys.argv[1]), jax.device_put(0, jax.devices()[-1])

    def remotely(function):
        return colocated_python(function).specialize(out_specs_fn=lambda x: x)

    def touch(x):
        time.sleep(0.2)
        (folder / str(int(x))).touch()
        return x
"""


@pytest.fixture(scope="module")
def up():
    with byway_up(workers=2, devices=1) as up:
        yield up


def script(source, folder):
    return ["-c", textwrap.dedent(PRELUDE) + textwrap.dedent(source), folder]


def test_calls_of_a_thread_that_has_ended_are_finished(tmp_path):
    source = """
        def start():
            step, call = jax.jit(lambda x: jax.debug.callback(touch, x)), remotely(touch)
            for n in range(3):
                step(x + n), call(x + 10 + n)
        thread = threading.Thread(target=start, daemon=True)
        thread.start(), thread.join()
    """
    byway_run(script(source, tmp_path), devices=1)
    assert sorted(map(int, os.listdir(tmp_path))) == [0, 1, 2, 10, 11, 12]


def test_a_save_that_nobody_waits_for_is_finished(tmp_path):
    source = """
        import datetime
        from pathwaysutils.persistence import helper
        helper.write_arrays(str(folder), ["x"], [remotely(touch)(x)], datetime.timedelta(hours=1))
    """
    byway_run(script(source, tmp_path), devices=1)
    assert any(tmp_path.rglob("manifest.ocdbt"))


def test_leaving_a_cluster_finishes_its_calls(tmp_path):
    source = f"""
        import pathlib, time, byway, jax
        from jax.experimental.colocated_python import colocated_python
        late = lambda x: time.sleep(0.5) or pathlib.Path("{tmp_path}/done").touch() or x
        with byway.start():
            call = colocated_python(late).specialize(out_specs_fn=lambda x: x)
            call(jax.device_put(0, jax.devices()[0]))
    """
    assert run([sys.executable, *code(source)]).stderr == ""
    assert os.listdir(tmp_path) == ["done"]


def test_work_may_begin_while_python_exits(up):
    source = """
        import atexit, jax
        from jax.experimental.colocated_python import colocated_python

        @atexit.register
        def report():
            x = colocated_python(lambda x: x + 1)(jax.device_put(1, jax.devices()[0]))
            jax.jit(lambda x: jax.debug.print("{}", x))(x)
    """
    assert up.run(code(source), timeout=60).stdout == "2\n"


def test_a_forked_child_finishes_its_callbacks(up):
    source = """
        import multiprocessing, time, jax

        def work():
            report = jax.jit(lambda x: jax.debug.callback(lambda x: time.sleep(0.2) or print(x), x))
            [report(n) for n in range(3)]

        multiprocessing.get_context("fork").Process(target=work).start()
    """
    assert up.run(code(source)).stdout == "0\n1\n2\n"


def test_only_errors_that_the_script_has_not_met_are_shown(up, tmp_path):
    source = """
        remotely(lambda x: {}["unread"])(x)
        try:
            remotely(lambda x: {}["caught"])(x).block_until_ready()
        except jax.errors.JaxRuntimeError:
            pass
    """
    said = up.run(script(source, tmp_path)).stderr
    assert "KeyError: 'unread'" in said and "KeyError: 'caught'" not in said


def test_the_effects_barrier_waits_for_colocated_calls_and_raises_their_errors(up, tmp_path):
    source = """
        remotely(touch)(x), jax.effects_barrier()
        print(*(path.name for path in folder.iterdir()))
        remotely(lambda x: {}["missing"])(x), jax.effects_barrier()
    """
    done = up.run(script(source, tmp_path), check=False)
    assert (done.returncode, done.stdout) == (1, "0\n") and "KeyError: 'missing'" in done.stderr


def test_a_long_wait_is_announced_and_only_a_second_ctrl_c_ends_it(up, tmp_path):
    source = "remotely(lambda x: time.sleep(600) or x)(x)"
    with background(up.command(script(source, tmp_path)), stderr=subprocess.PIPE) as process:
        assert "(1 left). Press Ctrl-C twice" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "Press Ctrl-C again" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "Panic" not in process.communicate(timeout=60)[1]
    eventually(lambda: not up.status()["clients"])


def test_a_batch_that_is_read_ahead_is_not_waited_for(up, tmp_path):
    source = """
        from byway.data import WorkerIterator
        def loader(index, count):
            yield np.ones(1)
            time.sleep(600)
        batches = WorkerIterator(loader, jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x")))
        print(next(batches))
    """
    done = up.run(script(source, tmp_path), timeout=60)
    assert (done.stdout, done.stderr) == ("[1. 1.]\n", "")


def test_a_clean_exit_prints_nothing(up, tmp_path):
    source = """
        kept = [jax.jit(lambda x, n=n: x + n).lower(x).compile() for n in range(30)]
        jax.jit(lambda x: jax.debug.callback(lambda: None))(x), remotely(touch)(x)
    """
    assert up.run(script(source, tmp_path)).stderr == ""
