"""Only the user who started a cluster gets in."""

import json
import os
import subprocess
import sys

import pytest
from harness import BYWAY, ROOT, background, byway_up, code, run

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")

NOBODY = 65534

# Everything is loaded before the switch, since the other user may not be able to read it.
PRELUDE = """
    import encodings.idna, json, os, socket, sys, byway, doors
    from grpc import _channel
    os.setuid(int(sys.argv.pop(1)))
"""


def as_user(user, script, *args):
    command = [sys.executable, *code(PRELUDE + script), user, *args]
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    return {"command": command, "env": {"PYTHONPATH": path}}


@pytest.fixture(scope="module")
def up():
    with byway_up(workers=1, stderr=subprocess.DEVNULL) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def tunnel(up):
    with background([BYWAY, "tunnel", up.target], stderr=subprocess.DEVNULL) as process:
        yield process.stdout.readline().split()[1]


@pytest.mark.parametrize(
    ("user", "answer", "page"), [(0, "in", 200), (NOBODY, "PERMISSION_DENIED", 403)]
)
def test_each_listener_admits_its_owner_and_refuses_another_user(up, tunnel, user, answer, page):
    script = """
    controller, tunnel, peer = sys.argv[1:]
    answers = [doors.link(controller, "worker"), doors.link(peer, "peer")]
    pages = []
    for address in controller, tunnel:
        answers += [doors.link(address, role) for role in ("client", "grpc", "http")]
        answers += [doors.call(address, m) for m in ("GetVersion", "IfrtSession")]
        answers += [doors.call(address, method) for method in doors.HOST_BUFFERS]
        pages += [doors.get(address, path) for path in ("/", "/status.json")]
    monitoring = [doors.get(controller, path) for path in ("/healthz", "/readyz", "/metrics")]
    print(json.dumps([answers, pages, monitoring]))
    """
    peer = up.status()["workers"][0]["address"]
    answers = json.loads(run(**as_user(user, script, up.target, tunnel, peer)).stdout)
    assert answers == [[answer] * 18, [page] * 4, [200] * 3]
