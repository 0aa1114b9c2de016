"""Workers sign in as the user's other tools do, against stand-ins for the vendors' services."""

import contextlib
import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import stores
from harness import byway_run, code

from benchmarks import simulated_s3

SAVE = """
    import jax, orbax.checkpoint as ocp, sys
    from byway import safetensors
    tree = {"x": jax.numpy.arange(5)}
    safetensors.save(sys.argv[1], tree)
    if sys.argv[1].startswith("s3"):
        ocp.PyTreeCheckpointer().save(sys.argv[1] + "/orbax", tree)
    print(safetensors.load(sys.argv[1])["x"])
"""


@contextlib.contextmanager
def service(answer):
    """Gives the same JSON to everyone. Yields its URL, and the text of each request."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            requests.append(f"{self.path}\n{self.headers}{body}")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


@pytest.fixture
def store():
    with simulated_s3.serve("models") as server:
        server.signers = set()
        server.observe = lambda request: server.signers.add(
            request.headers.get("Authorization", "").partition("/")[0]
        )
        yield server


def save(path):
    assert byway_run([*code(SAVE), path], workers=1, devices=1).stdout == "[0 1 2 3 4]\n"


def test_single_sign_on_for_aws(store, tmp_path):
    (cache := tmp_path / ".aws/sso/cache").mkdir(parents=True)
    token = {"accessToken": "signed-in", "expiresAt": "2099-01-01T00:00:00Z"}
    (cache / f"{hashlib.sha1(b'lab').hexdigest()}.json").write_text(json.dumps(token))
    (tmp_path / ".aws/config").write_text("""[default]
sso_session = lab
sso_account_id = 111122223333
sso_role_name = Researcher
region = us-west-2
[sso-session lab]
sso_start_url = https://lab.invalid/start
sso_region = us-west-2
""")
    keys = {"accessKeyId": "of-role", "secretAccessKey": "s", "sessionToken": "t"}
    keys["expiration"] = int(time.time() + 3600) * 1000
    with (
        service({"roleCredentials": keys}) as (portal, requests),
        stores.environment(
            tmp_path, AWS_ENDPOINT_URL_SSO=portal, AWS_ENDPOINT_URL_S3=store.endpoint
        ),
    ):
        save("s3://models/hub")
    assert all("Researcher" in request and "signed-in" in request for request in requests)
    assert store.signers == {"AWS4-HMAC-SHA256 Credential=of-role"}


def test_federated_credentials_for_google(store, tmp_path):
    (tmp_path / "identity").write_text("from-another-cloud")
    answer = {"access_token": "exchanged", "token_type": "Bearer", "expires_in": 3600}
    answer["issued_token_type"] = "urn:ietf:params:oauth:token-type:access_token"
    with service(answer) as (exchange, requests):
        account = {
            "type": "external_account",
            "audience": "lab",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": exchange,
            "credential_source": {"file": str(tmp_path / "identity")},
        }
        (file := tmp_path / "account.json").write_text(json.dumps(account))
        with stores.environment(
            tmp_path, GOOGLE_APPLICATION_CREDENTIALS=file, GOOGLE_BASE_URL=store.endpoint
        ):
            save("gs://models/hub")
    assert "from-another-cloud" in requests[0]
    assert store.signers == {"Bearer exchanged"}
