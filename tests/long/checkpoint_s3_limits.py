"""Amazon's limit on a copy, and slow answers, which SeaweedFS on loopback does not have."""

import time

import byway
import jax.numpy as jnp
import pytest
import stores
from byway import safetensors
from harness import eventually
from jax.errors import JaxRuntimeError

from benchmarks import simulated_s3
from benchmarks.simulated_s3 import Refusal


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with (
        simulated_s3.serve("models") as server,
        stores.environment(
            tmp_path_factory.mktemp("home"), AWS_ENDPOINT_URL=server.endpoint, **stores.KEYS
        ),
        byway.start(workers=1),
    ):
        yield server


store = stores.store


def tensors(count):
    """Each is 250 MB of one array, so that parts begin all over it."""
    return dict.fromkeys([f"w{n:02}" for n in range(count)], jnp.arange(62_500_000))


def is_copy(request):
    return request.source is not None


def assert_stored(path, saved):
    for name, tensor in saved.items():
        assert (safetensors.load(path, {name: tensor})[name] == tensor).all()


def test_a_file_of_over_5_gib(store):
    safetensors.save("s3://models/large.safetensors", saved := tensors(22))
    assert store.objects.keys() == {"large.safetensors"} and not store.uploads
    assert store.objects["large.safetensors"].size > simulated_s3.MAX_COPY_BYTES
    assert_stored("s3://models/large.safetensors", saved)


def test_a_slow_upload_and_a_slow_copy_are_waited_for(store):
    delayed = []

    def delay(request):
        if request.command == "PUT":
            delayed.append(is_copy(request))
            time.sleep(32)

    store.observe = delay
    safetensors.save("s3://models/slow.safetensors", saved := {"x": jnp.arange(10)})
    assert delayed == [False, True]
    assert_stored("s3://models/slow.safetensors", saved)


def test_a_part_whose_copy_fails_after_a_status_of_200_is_copied_again(store):
    failures = [Refusal(200, "InternalError"), Refusal(503, "SlowDown")]

    def fail(request):
        if is_copy(request) and failures:
            raise failures.pop()

    store.observe = fail
    safetensors.save("s3://models/again.safetensors", saved := tensors(2))
    assert not failures
    assert_stored("s3://models/again.safetensors", saved)


def test_a_refused_copy_leaves_nothing(store):
    def refuse(request):
        if is_copy(request) and request.query["partNumber"] == "2":
            raise Refusal(403, "AccessDenied")

    store.observe = refuse
    with pytest.raises(JaxRuntimeError, match="PERMISSION_DENIED.*put in place.*AccessDenied"):
        safetensors.save("s3://models/refused.safetensors", tensors(2))
    eventually(lambda: not store.objects and not store.uploads)
