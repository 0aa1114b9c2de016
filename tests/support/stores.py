"""Stores on loopback, and an environment in which nothing else can be found or asked."""

import contextlib
import json
import os
import subprocess
import time

import jax
import numpy as np
import pytest
from harness import eventually, run
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import isolation

KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "only-for-tests"}


@contextlib.contextmanager
def environment(home, **variables):
    """Hides the user's own credentials and settings, and every metadata service."""
    isolation.require()
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "GOOGLE_", "CLOUDSDK_")) or "proxy" in name.lower():
                patch.delenv(name)
        no_metadata = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
        no_metadata["GCE_METADATA_HOST"] = "127.0.0.1:1"
        for name, value in {"HOME": home, **no_metadata, **variables}.items():
            patch.setenv(name, str(value))
        yield


@contextlib.contextmanager
def seaweedfs(folder, bucket, flags=()):
    """Gives the process of a SeaweedFS whose S3 is on port 8333, and takes only `KEYS`."""
    isolation.require()
    name, secret = KEYS.values()
    identity = {
        "name": name,
        "credentials": [{"accessKey": name, "secretKey": secret}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = ["weed", "server", "-ip=127.0.0.1", f"-dir={folder}", "-master.telemetry=false"]
    command += ["-volume.max=32", "-master.volumeSizeLimitMB=256"]
    command += ["-s3", f"-s3.config={folder}/s3.json", *flags]
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            sign = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{name}:{secret}"]
            create = ["curl", "--fail", "--request", "PUT", *sign, f"127.0.0.1:8333/{bucket}"]
            eventually(lambda: time.sleep(0.2) or run(create, check=False).returncode == 0, 60)
            yield server
        finally:
            server.kill()


@pytest.fixture
def store(server):
    """The simulated S3 of a module's fixture `server`, which is emptied after the test."""
    yield server
    server.observe = lambda _: None
    server.objects.clear()


def sharding(*spec):
    return NamedSharding(Mesh(np.array(jax.devices()), ("x",)), P(*spec))
