"""The requests that a worker sends to S3, as a simulated one sees them."""

import itertools
import threading

import byway
import jax
import numpy as np
import pytest
import stores
from byway import safetensors
from harness import eventually
from jax.errors import JaxRuntimeError

from benchmarks import simulated_s3
from benchmarks.simulated_s3 import Refusal

REQUESTS = 10
# It takes twice as many parts as may be in flight.
VALUES = np.arange(REQUESTS << 22, dtype=np.uint32)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Only a profile tells of it, and that names no region."""
    home = tmp_path_factory.mktemp("home")
    with simulated_s3.serve("models") as server:
        server.region = "eu-north-1"
        (home / ".aws").mkdir()
        (home / ".aws/config").write_text(f"[profile lab]\nendpoint_url = {server.endpoint}\n")
        keys = "aws_access_key_id = lab-key\naws_secret_access_key = only-for-tests"
        (home / ".aws/credentials").write_text(f"[lab]\n{keys}\n")
        variables = {"AWS_PROFILE": "lab", "BYWAY_STORAGE_REQUESTS": REQUESTS}
        with stores.environment(home, **variables), byway.start(workers=1):
            yield server


store = stores.store


class Gather:
    """Holds some requests back until enough of them are in flight, and notes the most at once."""

    def __init__(self, enough, is_wanted):
        self.most, self._held, self._enough, self._is_wanted = 0, 0, enough, is_wanted
        self._lock, self._is_full = threading.Lock(), threading.Event()

    def __call__(self, request):
        if self._is_wanted(request):
            with self._lock:
                self._held += 1
                self.most = max(self.most, self._held)
                if self._held == self._enough:
                    # This leaves time for any beyond the bound to arrive as well.
                    threading.Timer(0.3, self._is_full.set).start()
            self._is_full.wait(10)
            self._is_full.set()
            with self._lock:
                self._held -= 1


def is_part(request):
    return "partNumber" in request.query


def is_large_read(request):
    first, _, last = request.headers.get("Range", "bytes=0-0")[6:].partition("-")
    return int(last) - int(first) > 1 << 20


def test_one_file_is_written_and_read_with_all_the_requests_allowed(store):
    store.observe = parts = Gather(REQUESTS, is_part)
    safetensors.save("s3://models/hub", {"x": jax.device_put(VALUES)})
    store.observe = reads = Gather(REQUESTS, is_large_read)
    assert np.array_equal(safetensors.load("s3://models/hub")["x"], VALUES)
    assert (parts.most, reads.most) == (REQUESTS, REQUESTS)


def test_requests_that_fail_once_are_repeated(store):
    numbers = itertools.count()

    def slow_down(request):
        if (is_part(request) or is_large_read(request)) and next(numbers) % 16 == 2:
            raise Refusal(503, "SlowDown")

    store.observe = slow_down
    safetensors.save("s3://models/hub", {"x": jax.device_put(VALUES)})
    assert np.array_equal(safetensors.load("s3://models/hub")["x"], VALUES)


def test_a_refused_part_fails_the_save_and_leaves_nothing(store):
    def refuse(request):
        if request.query.get("partNumber") == "3":
            raise Refusal(403, "AccessDenied")

    store.observe = refuse
    with pytest.raises(
        JaxRuntimeError, match=r"(?s)PERMISSION_DENIED.*s3://models/hub.*AccessDenied"
    ):
        safetensors.save("s3://models/hub", {"x": jax.device_put(VALUES)})
    eventually(lambda: not store.uploads)
    assert not store.objects


def test_a_save_that_times_out_gives_its_requests_to_the_next(store, monkeypatch):
    stalled = threading.Event()
    store.observe = lambda request: is_part(request) and "stuck" in request.key and stalled.wait()
    with monkeypatch.context() as patch, pytest.raises(JaxRuntimeError, match="timed out"):
        patch.setenv("BYWAY_CHECKPOINT_TIMEOUT", "1")
        safetensors.save("s3://models/stuck", {"x": jax.device_put(VALUES)})
    safetensors.save("s3://models/next", {"x": jax.device_put(VALUES[:10])})
    eventually(lambda: not store.uploads)
    stalled.set()
    assert list(store.objects) == ["next/model.safetensors"]


def test_a_mistyped_bucket_is_named(store):
    with pytest.raises(JaxRuntimeError, match="(?s)s3://modles/hub.*NoSuchBucket"):
        safetensors.save("s3://modles/hub", {"x": jax.device_put(VALUES[:10])})
    with pytest.raises(JaxRuntimeError, match="s3://my models/hub names no bucket"):
        safetensors.save("s3://my models/hub", {"x": jax.device_put(VALUES[:10])})
