import os
import signal

import byway
import jax
import pytest

# A shell starts a background job with Ctrl-C ignored, which the scripts under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    os.environ["BYWAY_LOG_DIR"] = str(tmp_path_factory.mktemp("logs"))
    os.environ["BYWAY_CACHE_DIR"] = str(tmp_path_factory.mktemp("programs"))


@pytest.fixture(scope="module")
def cluster():
    """Two workers of two devices each, as this process's JAX backend."""
    with byway.start(workers=2, devices_per_worker=2) as started:
        yield started


@pytest.fixture
def mesh(cluster):
    """Axis `w` runs over the workers, and `d` over the devices of each."""
    return jax.make_mesh((2, 2), ("w", "d"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
