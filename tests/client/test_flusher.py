"""The timer slack of the client's threads, which must not reach the script's own."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import byway
import pytest
from byway._patches import backend, flusher
from harness import byway_run, code
from jax._src import xla_bridge


def slack():
    get_timerslack = 30
    return ctypes.CDLL(None).prctl(get_timerslack, 0, 0, 0, 0)


def slack_of_new_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(slack).result()


def test_threads_that_the_client_starts_have_slack_and_the_script_has_none(monkeypatch):
    usual, seen = slack(), []

    def make():
        seen.append(slack_of_new_thread())
        return backend.make_stock_client()

    monkeypatch.setattr(xla_bridge, "_backend_factories", dict(xla_bridge._backend_factories))
    xla_bridge.register_backend_factory("proxy", make, priority=-1)
    with byway.start(workers=1):
        assert seen == [1_000_000]
        assert slack() == slack_of_new_thread() == usual


def test_the_client_of_byway_run_is_made_with_slack():
    script = """
        import ctypes, jax, jax.extend.backend
        from byway._patches import backend

        def make():
            print(ctypes.CDLL(None).prctl(30, 0, 0, 0, 0))
            return backend.make_stock_client()

        jax.extend.backend.register_backend_factory("proxy", make, priority=-1)
        jax.devices()
    """
    assert byway_run(code(script), workers=1).stdout.split() == ["1000000"]


def test_a_client_that_fails_leaves_the_slack_as_it_was():
    usual = slack()
    with pytest.raises(ZeroDivisionError):
        flusher.with_slack(lambda: 1 / 0)
    assert slack() == usual
