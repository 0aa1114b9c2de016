"""Profiles in a `gs://` bucket, which a server on loopback stands in for."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import harness
import profiles
import pytest


class Bucket(BaseHTTPRequestHandler):
    """The calls of the XML API that put and delete an object, on the folders under `root`."""

    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        name = Path(unquote(self.path).lstrip("/"))
        if not (self.server.root / name.parts[0]).is_dir():
            return self.reply(404)
        (self.server.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.server.root / name).write_bytes(body)
        self.reply(200)

    def do_DELETE(self):
        (self.server.root / unquote(self.path).lstrip("/")).unlink()
        self.reply(204)

    def reply(self, code):
        self.send_response(code)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def credentials(tmp_path):
    (tmp_path / "bucket").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.root = tmp_path
        threading.Thread(target=server.serve_forever, daemon=True).start()
        key = dict.fromkeys(["private_key", "private_key_id", "client_email"], "")
        key |= {"disable_oauth": True, "gcs_base_url": f"http://127.0.0.1:{server.server_port}"}
        yield {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(key), "no_proxy": "127.0.0.1"}
        server.shutdown()


def test_jax_and_unmodified_pathwaysutils_write_every_file_to_a_bucket(credentials, tmp_path):
    script = """
        import jax, numpy as np, pathwaysutils, pytest

        def work():
            for device in jax.devices():
                jax.jit(lambda x: x @ x)(jax.device_put(np.eye(8), device)).block_until_ready()

        stock_trace = jax.profiler.trace
        pathwaysutils.initialize()
        with stock_trace("gs://bucket/plain jax/"):
            work()
        with pytest.raises(jax.errors.JaxRuntimeError, match="cannot write a profile to gs://typo"):
            jax.profiler.start_trace("gs://typo/traces")
        with pathwaysutils.profiling.trace("gs://bucket/pathways", max_num_hosts=2):
            work()
        with jax.profiler.trace("gs://bucket/default"):
            work()
    """
    harness.byway_run(harness.code(script), devices=1, env=credentials)
    for name in ("plain jax", "pathways", "default"):
        run = profiles.only_run(tmp_path / "bucket" / name)
        assert profiles.cluster_processes(run) == ["byway_controller", *profiles.WORKERS]
        assert all(profiles.operations(run, worker) for worker in profiles.WORKERS)
        assert profiles.client_process(run) and not list(run.glob(".*"))
