"""A client of the IFRT Proxy protocol that sends whatever it is told, in jaxlib's own schema."""

import functools
import itertools
import queue

import grpc
import jaxlib_schema
import numpy as np
from google.protobuf import message_factory

SERVICE = "xla.ifrt.proxy.GrpcIfrtService"
VERSION = {"protocol_version": 28, "ifrt_serdes_version_number": 7}
SECONDS = 240

schema = functools.cache(jaxlib_schema.load)


class Refused(Exception):
    def __init__(self, status):
        code = next(code for code in grpc.StatusCode if code.value[0] == status.code)
        super().__init__(f"{code.name}: {status.message}")


def message(name, /, **fields):
    return message_factory.GetMessageClass(schema().FindMessageTypeByName(name))(**fields)


def serialized(type_name, proto_name, /, **fields):
    data = message(f"xla.ifrt.{proto_name}", **fields).SerializeToString()
    return {"type_name": f"xla::ifrt::{type_name}", "data": data}


def sharding(kind, devices, **fields):
    """`kind` is Hlo, Concrete, ConcreteEven or Opaque."""
    name, devices = f"{kind}Sharding", {"device_ids": devices}
    return {"serialized_sharding": serialized(name, f"{name}Proto", devices=devices, **fields)}


def single(device):
    name = "SingleDeviceSharding"
    return {"serialized_sharding": serialized(name, f"{name}Proto", device_id=device)}


def tiled(tiles, devices):
    shards = range(len(devices))
    cut = {"type": "OTHER", "tile_assignment_dimensions": tiles, "tile_assignment_devices": shards}
    return sharding("Hlo", devices, xla_op_sharding=cut)


def spec(dims, sharding, dtype="F32"):
    return {"dtype": {"kind": f"KIND_{dtype}"}, "shape": {"dims": dims}, "sharding": sharding}


def connect(target):
    address = target.removeprefix("grpc://")
    return grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])


def method(channel, name):
    found = schema().FindServiceByName(SERVICE).methods_by_name[name]
    sides = ("stream" if s else "unary" for s in (found.client_streaming, found.server_streaming))
    return getattr(channel, "_".join(sides))(
        f"/{SERVICE}/{name}",
        request_serializer=lambda m: m if isinstance(m, bytes) else m.SerializeToString(),
        response_deserializer=message_factory.GetMessageClass(found.output_type).FromString,
    )


class Session:
    """One request at a time, each waited for."""

    def __init__(self, target):
        self.channel = connect(target)
        self.requests = queue.SimpleQueue()
        self.handles, self.ops = itertools.count(1), itertools.count(1)
        header = message("xla.ifrt.proxy.GrpcIfrtSessionMetadata", version=VERSION)
        self.responses = method(self.channel, "IfrtSession")(
            iter(self.requests.get, None),
            metadata=[("ifrt-proxy-grpc-ifrt-session-metadata-bin", header.SerializeToString())],
            timeout=SECONDS,
        )
        self.id = self.call("init").session_id

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.requests.put(None)
        self.channel.close()

    def new(self, count=1):
        return [next(self.handles) for _ in range(count)]

    def call(self, kind, /, **fields):
        return self.send(message("xla.ifrt.proxy.IfrtRequest", **{f"{kind}_request": fields}))

    def send(self, request):
        """Gives the response, which must be of the request's own kind, or raises its status."""
        request.request_metadata.op_id = next(self.ops)
        self.requests.put(request)
        response = next(self.responses)
        assert response.response_metadata.op_id == request.request_metadata.op_id
        kind = response.WhichOneof("response")
        if kind is None:
            assert response.response_metadata.status.code != 0
            raise Refused(response.response_metadata.status)
        assert kind == request.WhichOneof("request").removesuffix("request") + "response"
        return getattr(response, kind)

    def store(self, handle, data, size=None, session=None):
        header = message(
            "xla.ifrt.proxy.GrpcHostBufferStoreMetadata",
            session_id=self.id if session is None else session,
            handle=handle,
            buffer_size=len(data) if size is None else size,
        )
        method(self.channel, "HostBufferStore")(
            iter([message("xla.ifrt.proxy.GrpcHostBufferStoreRequest", data=data)]),
            metadata=[
                ("ifrt-proxy-grpc-host-buffer-store-metadata-bin", header.SerializeToString())
            ],
            timeout=SECONDS,
        )

    def lookup(self, handle, session=None):
        return b"".join(self.chunks(handle, session))

    def chunks(self, handle, session=None):
        session = self.id if session is None else session
        name = message(
            "xla.ifrt.proxy.GrpcHostBufferLookupRequest", session_id=session, handle=handle
        )
        chunks = method(self.channel, "HostBufferLookup")(name, timeout=SECONDS)
        return (chunk.data for chunk in chunks)

    def put(self, value, device=0):
        (handle,) = self.new()
        self.call(
            "make_array_from_host_buffer",
            **spec(value.shape, single(device)),
            host_buffer_handle=handle,
            array_handle=handle,
        )
        self.store(handle, value.tobytes())
        return handle

    def assemble(self, shards, dims, sharding):
        (handle,) = self.new()
        self.call(
            "assemble_array_from_single_device_arrays",
            **spec(dims, sharding),
            single_device_array_handles=shards,
            result_handle=handle,
        )
        return handle

    def put_rows(self, value, devices):
        """An array that is cut by rows."""
        blocks = np.split(value, len(devices))
        shards = [self.put(block, device) for block, device in zip(blocks, devices, strict=True)]
        return self.assemble(shards, value.shape, tiled([len(devices), 1], devices))

    def wait(self, *handles):
        self.call("check_value_ready", value_handles=handles)

    def get(self, handle):
        (buffer,) = self.new()
        self.call("copy_to_host_buffer", array_handle=handle, host_buffer_handle=buffer)
        return self.lookup(buffer)

    def shards(self, handle, count):
        shards = self.new(count)
        self.call(
            "disassemble_into_single_device_arrays", array_handle=handle, result_handles=shards
        )
        return [self.get(shard) for shard in shards]
