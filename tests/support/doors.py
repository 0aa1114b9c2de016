"""Knocks at each kind of byway listener, and gives the answer in one word."""

import contextlib
import http.client
import os
import socket
import ssl
import struct
import sys

import byway
import grpc
import psutil
from harness import ROOT, code

ROLES = {"client": 0, "worker": 1, "peer": 2, "grpc": 3, "http": 4}
SERVICE = "/xla.ifrt.proxy.GrpcIfrtService/"
HOST_BUFFERS = ("HostBufferStore", "HostBufferLookup", "HostBufferDelete")
NOBODY = 65534

# Everything is loaded before the switch, since the other user may not be able to read it.
PRELUDE = """
    import encodings.idna, json, os, socket, struct, sys, byway, doors
    from grpc import _channel
    os.setuid(int(sys.argv.pop(1)))
"""


def as_user(user, script, *args):
    """The arguments for `run` or `background` that run a script, indented once, as this user."""
    command = [sys.executable, *code(PRELUDE + script), user, *args]
    path = os.pathsep.join(
        filter(None, [str(ROOT / "tests/support"), os.environ.get("PYTHONPATH")])
    )
    return {"command": command, "env": {"PYTHONPATH": path}}


def connect(address, certificate=None):
    """A socket, which speaks TLS if it is given a certificate to trust."""
    host, port = byway._native.parse_address(address)
    plain = socket.create_connection((host, port), timeout=30)
    if certificate is None:
        return plain
    context = ssl.create_default_context(cadata=certificate)
    return context.wrap_socket(plain, server_hostname="byway")


def verdict(address, role, certificate=None, token=None, version=byway.__version__):
    """Opens a link. Gives `in`, or the reason for the refusal."""

    def text(value):
        return bytes([len(value)]) + value.encode()

    hello = text(version) + bytes([ROLES[role]]) + (b"\1" + text(token) if token else b"\0")
    with connect(address, certificate) as link, link.makefile("rb") as answers:
        link.sendall(b"\0byway\r\n" + struct.pack("<IQ", len(hello), 0) + hello)
        answer = answers.read(struct.unpack("<IQ", answers.read(12))[0])
    return "in" if answer[0] == 0 else answer[3 if answer[1] & 0x80 else 2 :].decode()


def link(*args, **options):
    return verdict(*args, **options).split(":")[0]


def call(address, method):
    """Makes a gRPC call with one empty message. Gives `in` or the refusal's code and reason."""
    target = address.removeprefix("grpc://")
    with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            list(channel.stream_stream(SERVICE + method)(iter([b""]), timeout=30))
        except grpc.RpcError as error:
            # These are the service's own complaints about the empty message.
            is_heard = error.code().name in ("INVALID_ARGUMENT", "FAILED_PRECONDITION")
            if not is_heard and "no open session" not in error.details():
                return error.code().name
    return "in"


def get(address, path, certificate=None, **headers):
    with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = connect(address, certificate)
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status


def gloo_of(worker):
    """Where the Gloo of a worker in the status listens: at its one port that is not byway's."""
    own = int(worker["address"].rpartition(":")[2])
    sockets = psutil.Process(worker["pid"]).net_connections()
    (address,) = (s.laddr for s in sockets if s.status == "LISTEN" and s.laddr.port != own)
    return f"{address.ip}:{address.port}"


def gloo(address):
    """Connects to Gloo, and claims to be each of its first peers. Gives `out` if all are closed."""
    for number in range(8):
        with connect(address) as link:
            try:
                link.sendall(struct.pack("<q", number))
                if link.recv(1):
                    return "in"
            except TimeoutError:
                return "in"
            except ConnectionError:
                pass
    return "out"


def store_of(pid):
    """The name of a worker's rendezvous socket."""
    names = (socket.laddr for socket in psutil.Process(pid).net_connections("unix"))
    return next(name for name in names if name.endswith(".byway-store")).removeprefix("@")


def store(name):
    """Asks a rendezvous store for the one value that every store has."""
    key = b"cpu:global_topology/cpu"
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"unix-abstract:{name}", options) as channel:
        get = channel.unary_unary("/xla.coordination.CoordinationService/GetKeyValue")
        try:
            get(b"\x12" + bytes([len(key)]) + key, timeout=30)
        except grpc.RpcError as error:
            return error.code().name
    return "in"
