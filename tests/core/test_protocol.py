"""The server against a raw gRPC client, which sends what JAX never would."""

import contextlib
import random

import grpc
import numpy as np
import pytest
import raw_client as raw
from google.protobuf.descriptor import FieldDescriptor
from harness import bytes_in_use, byway_up, eventually, pids
from raw_client import Refused, Session, message, sharding, single, spec, tiled

DEVICES = [0, 1, 2, 3]
X = np.arange(24, dtype=np.float32).reshape(4, 6)
ROWS = [row.tobytes() for row in X]
BY_ROWS = tiled([4, 1], DEVICES)
ROW_SHAPE = {"dims": [1, 6]}

# It gathers, so it is collective.
DOUBLE = b"""
module @double attributes {mhlo.num_partitions = 4 : i32} {
  func.func @main(%x: tensor<4x6xf32> {mhlo.sharding = "{devices=[4,1]<=[4]}"})
      -> (tensor<4x6xf32> {mhlo.sharding = "{replicated}"}) {
    %y = stablehlo.add %x, %x : tensor<4x6xf32>
    return %y : tensor<4x6xf32>
  }
}
"""


@pytest.fixture(scope="module")
def up():
    with byway_up(flags=["--memory-per-worker=256M"]) as started:
        yield started


@pytest.fixture(autouse=True)
def nothing_ends_and_nothing_stays(up):
    before = pids(up.status())
    yield

    def is_clean():
        status = up.status()
        assert (pids(status), status["failures"]) == (before, [])
        queued = sum(worker["queued"] for worker in status["workers"])
        return not (status["clients"] or queued or bytes_in_use(status))

    eventually(is_clean)


@pytest.fixture
def session(up):
    with Session(up.target) as opened:
        yield opened


def compilation(module=DOUBLE, devices=DEVICES):
    assignment = {
        "replica_count": 1,
        "computation_count": len(devices),
        "computation_devices": [{"replica_device_ids": [device]} for device in devices],
    }
    build = {
        "device_ordinal": -1,
        "num_replicas": 1,
        "num_partitions": len(devices),
        "use_spmd_partitioning": True,
        "device_assignment": assignment,
    }
    options = {"executable_build_options": build}
    return {
        "program": {"type_name": "xla::ifrt::XlaProgram", "data": module},
        "compile_options": raw.serialized(
            "XlaCompileOptions", "XlaCompileOptionsProto", compile_options=options
        ),
    }


def compile_double(session):
    return session.call("compile", **compilation()).loaded_executable_handle


def execute(session, executable, *args):
    run = {"loaded_executable_handle": executable, "args_handles": args}
    return session.call("loaded_executable_execute", **run).outputs[0].array_handle


def check_that_it_still_works(session):
    doubled = execute(session, compile_double(session), session.put_rows(X, DEVICES))
    assert session.get(doubled) == (2 * X).tobytes()


def remap_plans():
    """Both forms of the plan that gives output `n` the rows `n` and `n + 2`."""
    outputs = [spec([2, 6], tiled([2, 1], [n, n + 2])) for n in (0, 1)]
    specs = {"input_specs": [spec([4, 6], BY_ROWS)], "output_specs": outputs}
    ranges = {"from_end": [4], "from_step": [2], "to_start": [0], "to_end": [2], "to_step": [1]}
    mappings = [{"out_array": n, "from_start": [n], **ranges} for n in (0, 1)]
    devices = [
        {"out_array": n, "input_devices": [{"device_list": {"device_ids": [n, n + 2]}}]}
        for n in (0, 1)
    ]
    return [{**specs, "mappings": mappings}, {**specs, "input_devices_for_output": devices}]


def upload_of_rows(result, buffers, cut=BY_ROWS):
    row = {"dtype": {"kind": "KIND_F32"}, "shape": ROW_SHAPE}
    one = {
        "array_spec": spec([4, 6], cut),
        "addressable_shard_indices": [{"indices": [n]} for n in range(4)],
        "host_buffers": [{**row, "host_buffer_handle": buffer} for buffer in buffers],
    }
    return {"specs": [one], "array_handles": [result]}


def sound_requests(session):
    """A request of each kind that byway serves, on new arrays and with new handles."""
    rows, one, (a, b, c, d, status) = session.put_rows(X, DEVICES), session.put(X), session.new(5)
    shards = [session.put(X[n : n + 1], n) for n in DEVICES]
    executable = {"loaded_executable_handle": compile_double(session)}
    run = {**executable, "args_handles": [rows], "execute_options": {"fill_status": True}}
    session.call("loaded_executable_execute", **run, result_status_handle=status)
    inputs = {"array_handles": [rows], "result_handles": [a]}
    return {
        "init": {},
        "check_future": {"future_handle": 1 << 48},
        "check_value_ready": {"value_handles": [rows, one]},
        "make_array_from_host_buffer": {
            **spec([1, 6], single(2)),
            "byte_strides": {"strides": [24, 4]},
            "host_buffer_handle": a,
            "array_handle": a,
        },
        "make_arrays_from_host_buffer_shards": upload_of_rows(a, [a, b, c, d]),
        "make_error_arrays": {"error": {"code": 3, "message": "no"}, "array_handles": [a]},
        "assemble_array_from_single_device_arrays": {
            **spec([4, 6], BY_ROWS),
            "single_device_array_handles": shards,
            "result_handle": a,
        },
        "disassemble_into_single_device_arrays": {
            "array_handle": rows,
            "result_handles": [a, b, c, d],
        },
        "fully_replicated_shard": {"array_handle": one, "result_handle": a},
        "remap_arrays": {**inputs, "plan": remap_plans()[a % 2], "result_handles": [a, b]},
        "bitcast_arrays": {**inputs, "array_specs": [spec([4, 12], BY_ROWS, "U16")]},
        "reshard_arrays": {**inputs, "array_specs": [spec([4, 6], tiled([2, 2], [3, 0, 1, 2]))]},
        "copy_arrays": {**inputs, "device_ids": [2, 3, 0, 1], "memory_kind": "pinned_host"},
        "copy_to_host_buffer": {
            "array_handle": one,
            "host_buffer_handle": a,
            "byte_strides": {"strides": [4, 16]},
        },
        "hash_values": {"value_handles": [one], "hash_mode": "HASH_MODE_LOGICAL"},
        "delete_array": {"array_handle": [one]},
        "is_array_deleted": {"array_handle": one},
        "destruct_array": {"array_handle": [one]},
        "compile": compilation(),
        "loaded_executable_metadata": executable,
        "loaded_executable_execute": {**run, "result_array_handle": [a], "result_status_handle": b},
        "loaded_executable_fetch_execute_result": {"result_status_handle": status},
        "loaded_executable_cost_analysis": executable,
        "loaded_executable_human_readable_program_text": executable,
        "loaded_executable_destruct": executable,
        "get_default_device_assignment": {"num_replicas": 2, "num_partitions": 2},
        "get_default_layout": {"dtype": {"kind": "KIND_S4"}, "dims": [2, 3]},
        "cancel_execution": {"cancellation_handle": 1},
    }


def request_kinds():
    oneof = (
        raw.schema().FindMessageTypeByName("xla.ifrt.proxy.IfrtRequest").oneofs_by_name["request"]
    )
    return [field.name.removesuffix("_request") for field in oneof.fields]


def carry_out(session, request):
    """Sends a request and its host buffers, and waits for the arrays that it names."""
    body = getattr(request, request.WhichOneof("request"))
    fields = [(f.name, value) for m in messages_in(body) for f, value in m.ListFields()]
    try:
        response = session.send(request)
    finally:
        if request.WhichOneof("request").startswith("make_array"):
            holders = [m for m in messages_in(body) if hasattr(m, "host_buffer_handle")]
            for buffer in {holder.host_buffer_handle for holder in holders}:
                session.store(buffer, ROWS[0])
    for name, value in fields:
        if name.endswith(("array_handle", "array_handles", "result_handle", "result_handles")):
            for handle in [value] if isinstance(value, int) else value:
                try:
                    session.wait(handle)
                except Refused as refusal:
                    assert "a bug in byway" not in str(refusal), request
    return response


def messages_in(root):
    yield root
    for field, value in root.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for child in value if field.is_repeated else [value]:
                yield from messages_in(child)


def request(kind, fields):
    return message("xla.ifrt.proxy.IfrtRequest", **{f"{kind}_request": fields})


def test_every_kind_of_request_is_served_or_refused_by_name(session):
    answers, refusals = {}, {}
    for kind in request_kinds():
        try:
            answers[kind] = carry_out(session, request(kind, sound_requests(session).get(kind, {})))
        except Refused as refusal:
            refusals[kind] = str(refusal)
    assert set(answers) == set(sound_requests(session)), refusals
    for refusal in refusals.values():
        assert (
            refusal.startswith("UNIMPLEMENTED: byway does not support") and "upgrade" not in refusal
        )
    assert [device.id for device in answers["init"].all_devices] == DEVICES
    assert not answers["is_array_deleted"].deleted
    assert answers["get_default_layout"].serialized_pjrt_layout == b"{1,0:E(4)}"
    partitions = answers["get_default_device_assignment"].device_assignment.computation_devices
    assert [list(partition.replica_device_ids) for partition in partitions] == [[0, 2], [1, 3]]
    assert len(answers["loaded_executable_metadata"].parameter_shardings.shardings) == 1
    assert "flops" in answers["loaded_executable_cost_analysis"].attributes.attributes
    text = answers["loaded_executable_human_readable_program_text"].human_readable_program_text
    assert "all-gather" in text
    assert session.lookup(download(session)) == X.T.tobytes()


def test_a_hash_follows_the_value_and_only_a_physical_one_the_sharding(session):
    value = np.arange(32, dtype=np.float32).reshape(4, 8)
    blocks = [block for rows in np.split(value, 2) for block in np.split(rows, 2, axis=1)]
    grid = [session.put(block, device) for block, device in zip(blocks, DEVICES, strict=True)]
    equal = [
        session.put(value),
        session.put_rows(value, [3, 0]),
        session.assemble(grid, value.shape, raw.tiled([2, 2], DEVICES)),
    ]
    others = [session.put(x) for x in (value[::-1], value.reshape(8, 4), value + (value == 17))]

    def distinct(handles, mode):
        reply = session.call("hash_values", value_handles=handles, hash_mode=f"HASH_MODE_{mode}")
        assert len(reply.hashes) == len(handles)
        return len(set(reply.hashes))

    assert distinct(equal, "LOGICAL") == 1
    assert distinct(equal + others, "LOGICAL") == 4
    assert distinct([*equal, session.put(value, device=2)], "PHYSICAL") == 3


def download(session):
    fields = sound_requests(session)["copy_to_host_buffer"]
    session.call("copy_to_host_buffer", **fields)
    return fields["host_buffer_handle"]


@pytest.mark.parametrize("form", [0, 1], ids=["mappings", "input_devices_for_output"])
def test_a_remap_regroups_shards_and_a_donating_one_deletes_its_input(session, form):
    rows, results = session.put_rows(X, DEVICES), session.new(2)
    session.call(
        "remap_arrays",
        plan=remap_plans()[form],
        array_handles=[rows],
        result_handles=results,
        copy_semantics="ARRAY_COPY_SEMANTICS_DONATE_INPUT",
    )
    assert [session.shards(result, 2) for result in results] == [ROWS[0::2], ROWS[1::2]]
    assert session.call("is_array_deleted", array_handle=rows).deleted


def test_a_bitcast_keeps_the_bytes_and_changes_the_type(session):
    fields = sound_requests(session)["bitcast_arrays"]
    session.call("bitcast_arrays", **fields)
    (result,) = fields["result_handles"]
    assert session.shards(result, 4) == ROWS
    with pytest.raises(Refused, match=r"has shards of uint16\[1, 12\], not float32\[1, 6\]"):
        execute(session, compile_double(session), result)


def test_a_bitcast_cannot_change_the_number_of_strings(session):
    (strings,), contents = session.new(), {"strings": [b"a", b"b"]}
    upload = {"host_buffer_handle": strings, "array_handle": strings}
    session.call("make_array_from_host_buffer", **spec([2], single(0), "STRING"), **upload)
    session.store(
        strings, message("xla.ifrt.proto.StringArrayContents", **contents).SerializeToString()
    )
    more = [spec([5], single(0), "STRING")]
    with pytest.raises(Refused, match="cannot bitcast"):
        session.call(
            "bitcast_arrays",
            array_handles=[strings],
            array_specs=more,
            result_handles=session.new(),
        )


def test_an_error_array_passes_its_error_to_all_that_uses_it(session):
    failed, copy = session.new(2)
    error = {"code": grpc.StatusCode.DATA_LOSS.value[0], "message": "the disk has burnt"}
    session.call("make_error_arrays", error=error, array_handles=[failed])
    for use in (
        lambda: session.wait(failed),
        lambda: session.get(failed),
        lambda: execute(session, compile_double(session), failed),
        lambda: session.call("copy_arrays", array_handles=[failed], result_handles=[copy]),
        lambda: session.wait(copy),
    ):
        with pytest.raises(Refused, match=r"^DATA_LOSS: the disk has burnt$"):
            use()


def concrete(**fields):
    return sharding(
        "Concrete", DEVICES, shape={"dims": [4, 6]}, shard_shapes=[ROW_SHAPE] * 4, **fields
    )


UNPLACED = {
    "even": sharding("ConcreteEven", DEVICES, shape={"dims": [4, 6]}, shard_shape=ROW_SHAPE),
    "concrete": concrete(),
    "opaque": sharding("Opaque", DEVICES),
}


@pytest.mark.parametrize("kind", UNPLACED)
def test_an_array_whose_shards_have_no_place_runs_and_is_copied_but_not_resharded(session, kind):
    shards = [session.put(X[n : n + 1], n) for n in DEVICES]
    array, (copy, other) = session.assemble(shards, [4, 6], UNPLACED[kind]), session.new(2)
    assert session.shards(array, 4) == ROWS
    assert session.get(execute(session, compile_double(session), array)) == (2 * X).tobytes()
    session.call(
        "copy_arrays", array_handles=[array], device_ids=[3, 2, 1, 0], result_handles=[copy]
    )
    assert session.shards(copy, 4) == ROWS
    whole = [spec([4, 6], single(0))]
    with pytest.raises(Refused, match="does not say where its shards belong"):
        session.call(
            "reshard_arrays", array_handles=[array], array_specs=whole, result_handles=[other]
        )


def test_a_concrete_sharding_with_index_domains_is_resharded_by_them(session):
    domains = [{"origin": {"elements": [3 - n, 0]}, "shape": ROW_SHAPE} for n in range(4)]
    buffers, (array, whole) = session.new(4), session.new(2)
    upload = upload_of_rows(array, buffers, concrete(index_domains=domains))
    session.call("make_arrays_from_host_buffer_shards", **upload)
    for buffer, row in zip(buffers, ROWS, strict=True):
        session.store(buffer, row)
    specs = [spec([4, 6], single(3))]
    session.call("reshard_arrays", array_handles=[array], array_specs=specs, result_handles=[whole])
    assert session.get(whole) == X[::-1].tobytes()


@pytest.mark.parametrize(
    ("change", "data", "reason"),
    [
        ({"dtype": {"kind": 77}}, ROWS[0], "unknown dtype 77"),
        ({"dtype": {"kind": "KIND_F64"}}, ROWS[0], "takes 48 bytes, not 24"),
        ({"shape": {"dims": [-6]}}, ROWS[0], "negative dimension"),
        ({"shape": {"dims": [1 << 40, 1 << 40]}}, ROWS[0], "over the limit"),
        ({"shape": {"dims": [1] * 65}}, ROWS[0], "rank 65"),
        ({"shape": {"dims": [1 << 40]}}, ROWS[0], "RESOURCE_EXHAUSTED"),
        ({"sharding": single(4)}, ROWS[0], "no device 4 in a cluster of 4"),
        ({"sharding": single(-1)}, ROWS[0], "no device has id -1"),
        ({"sharding": tiled([2], [1, 1])}, ROWS[0], "device 1 is listed twice"),
        ({"sharding": tiled([2], [0, 1])}, ROWS[0], "cannot fill a partitioned array"),
        ({"byte_strides": {"strides": [4, 4]}}, ROWS[0], "do not fit shape"),
        ({"byte_strides": {"strides": [1 << 62]}}, ROWS[0], "overflow"),
        ({}, ROWS[0][:-1], "takes 24 bytes, not 23"),
        ({}, bytes(1 << 20), "takes 24 bytes, not 1048576"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_upload_leaves_its_reason_in_its_array_and_harms_no_other(
    session, change, data, reason
):
    sound, (array,) = session.put(X), session.new()
    fields = {**spec([6], single(0)), "host_buffer_handle": array, "array_handle": array, **change}
    with contextlib.suppress(Refused):
        session.call("make_array_from_host_buffer", **fields)
    session.store(array, data)
    with pytest.raises(Refused, match=reason):
        session.get(array)
    assert session.get(sound) == X.tobytes()


def test_a_host_buffer_that_is_shorter_than_it_said_fails_its_array(session):
    (array,) = session.new()
    fields = {**spec([6], single(0)), "host_buffer_handle": array, "array_handle": array}
    session.call("make_array_from_host_buffer", **fields)
    session.store(array, ROWS[0][:20], size=24)
    with pytest.raises(Refused, match="of 24 bytes came with 20"):
        session.wait(array)
    check_that_it_still_works(session)


def test_a_run_with_wrong_arguments_fails_alone(session):
    executable, sound = compile_double(session), session.put_rows(X, DEVICES)
    deleted, (integers,) = session.put_rows(X, DEVICES), session.new()
    session.call("delete_array", array_handle=[deleted])
    specs = [spec([4, 6], BY_ROWS, "S32")]
    session.call(
        "bitcast_arrays", array_handles=[sound], array_specs=specs, result_handles=[integers]
    )
    for args, reason in [
        ([integers], r"has shards of int32\[1, 6\]"),
        ([session.put_rows(X.reshape(8, 3), DEVICES)], r"has shards of float32\[2, 3\]"),
        ([session.put_rows(X, [1, 0, 2, 3])], r"is on devices \[1, 0, 2, 3\]"),
        ([sound, sound], "takes 1 arguments, not 2"),
        ([deleted], "deleted or donated"),
        ([0], "no array with handle 0"),
    ]:
        with pytest.raises(Refused, match=f"^INVALID_ARGUMENT: .*{reason}"):
            execute(session, executable, *args)
    assert session.get(execute(session, executable, sound)) == (2 * X).tobytes()


def test_a_handle_that_is_in_use_keeps_its_array(session):
    first, second = session.put(X), session.put(-X)
    with pytest.raises(Refused, match="already in use"):
        session.call("copy_arrays", array_handles=[second], result_handles=[first])
    assert session.get(first) == X.tobytes()


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (compilation(module=b"ML\xefRbroken"), "(?i)pars|bytecode"),
        (compilation(devices=[0, 1, 2, 9]), "no device 9"),
        (compilation(devices=[0, 1, 2, 2]), "device 2 is listed twice"),
        ({"program": {"type_name": "Lisp"}}, 'programs of type "Lisp"'),
    ],
    ids=["module", "device", "twice", "type"],
)
def test_a_wrong_program_fails_alone(session, fields, reason):
    with pytest.raises(Refused, match=reason):
        session.call("compile", **fields)
    check_that_it_still_works(session)


def test_no_handle_or_host_buffer_reaches_another_session(up, session):
    array, executable, buffer = session.put(X), compile_double(session), download(session)
    with Session(up.target) as other:
        other.handles = iter(range(1000, 2000))
        other.call("delete_array", array_handle=[array])
        other.call("destruct_array", array_handle=[array])
        other.call("loaded_executable_destruct", loaded_executable_handle=executable)
        with pytest.raises(Refused, match="no array with handle"):
            other.get(array)
        with pytest.raises(Refused, match="no executable with handle"):
            execute(other, executable, other.put_rows(X, DEVICES))
        with pytest.raises(grpc.RpcError, match="has no host buffer"):
            other.lookup(buffer)
        for guess in (0, 1, 2, other.id - 1, other.id + 1):
            with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
                other.lookup(buffer, session=guess)
            with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
                other.store(buffer, b"", session=guess)
        upcoming = next(session.handles) + 1
        other.store(upcoming, (-X).tobytes())
        assert (session.put(X), session.get(upcoming)) == (upcoming, X.tobytes())
    assert session.get(array) == X.tobytes()
    assert session.lookup(buffer) == X.T.tobytes()
    assert (
        session.get(execute(session, executable, session.put_rows(X, DEVICES))) == (2 * X).tobytes()
    )


@pytest.mark.parametrize(
    ("oldest", "newest", "remedy"), [(3, 15, "upgrade jax and jaxlib"), (90, 99, "upgrade byway")]
)
def test_an_unsupported_version_is_refused_with_the_remedy(up, oldest, newest, remedy):
    versions = {
        "min_version": {"protocol_version": oldest},
        "max_version": {"protocol_version": newest},
    }
    offer = message("xla.ifrt.proxy.GrpcGetVersionRequest", **versions)
    with raw.connect(up.target) as channel, pytest.raises(grpc.RpcError, match=remedy):
        raw.method(channel, "GetVersion")(offer)


def test_bytes_that_are_no_request_end_only_their_session(up, session):
    with Session(up.target) as other:
        other.wait(other.put(X))
        other.requests.put(b"\xff" * 9)
        with pytest.raises(grpc.RpcError, match="failed to decode"):
            next(other.responses)
    check_that_it_still_works(session)


def test_a_client_that_leaves_amid_its_transfers_leaves_nothing_behind(up, session):
    large, (unread, unsent, copy) = session.put(np.zeros(1 << 19, np.float32)), session.new(3)
    session.call("copy_to_host_buffer", array_handle=large, host_buffer_handle=unread)
    fields = {**spec([1 << 19], single(0)), "host_buffer_handle": unsent, "array_handle": unsent}
    session.call("make_array_from_host_buffer", **fields)
    session.call("copy_arrays", array_handles=[unsent], device_ids=[3], result_handles=[copy])
    eventually(lambda: bytes_in_use(up.status()) == 4 << 20)


NUMBERS = [0, 0, 1, 1, 2, 2, 3, 4, 5, 6, 12, 24, 99, -1, 2**31 - 1, 2**40, 2**62, -(2**63)]

# The messages that travel as bytes, by their type names.
WRAPPED = {
    f"xla::ifrt::{name}": f"xla.ifrt.{name}Proto"
    for name in ("HloSharding", "SingleDeviceSharding", "ConcreteEvenSharding", "ConcreteSharding")
}


def mutate(rng, root, handles):
    """Changes, adds, repeats or removes one field, at any depth. XLA's own input stays as it is."""
    target = rng.choice(list(messages_in(root)))
    if name := WRAPPED.get(getattr(target, "type_name", None)):
        inner = message(name)
        inner.ParseFromString(target.data)
        mutate(rng, inner, handles)
        target.data = inner.SerializeToString()
        return
    present = [field for field, _ in target.ListFields()]
    if not (fields := present * 3 + list(target.DESCRIPTOR.fields)):
        return
    field = rng.choice(fields)
    value = getattr(target, field.name)
    number = rng.choice(handles if "handle" in field.name else NUMBERS)
    is_number = field.cpp_type < FieldDescriptor.CPPTYPE_DOUBLE or field.enum_type
    # A number may not fit its field.
    with contextlib.suppress(ValueError, OverflowError):
        if rng.random() < 0.1:
            target.ClearField(field.name)
        elif is_number and not field.is_repeated:
            setattr(target, field.name, number)
        elif is_number and value and rng.random() < 0.7:
            value[rng.randrange(len(value))] = number
        elif is_number:
            value.append(number)
        elif not field.message_type or field.message_type.GetOptions().map_entry:
            target.ClearField(field.name)
        elif not field.is_repeated:
            value.SetInParent()
        elif value and rng.random() < 0.5:
            value.pop()
        else:
            value.add().CopyFrom(value[0])


@pytest.mark.parametrize("seed", range(4))
def test_mutated_and_random_requests_are_all_answered(session, seed):
    rng, kinds, served, refused = random.Random(seed), request_kinds(), set(), set()
    for _ in range(8):
        sound = sound_requests(session)
        newest = next(session.handles)
        handles = [0, *range(newest - 16, newest + 8), (1 << 48) + 3, 2**64 - 1]
        session.handles = iter(range(newest + 8, 1 << 40))
        for kind in rng.choices(kinds + [kind for kind in sound if "array" in kind] * 3, k=60):
            made = request(kind, sound.get(kind, {}) if rng.random() < 0.9 else {})
            body = getattr(made, f"{kind}_request")
            for _ in range(rng.choice([1, 1, 2, 3, 10])):
                mutate(rng, body, handles)
            try:
                carry_out(session, made)
                served.add(kind)
            except Refused as refusal:
                assert "a bug in byway" not in str(refusal), made
                refused.add(kind)
            if rng.random() < 0.8:
                results = sound["disassemble_into_single_device_arrays"]["result_handles"]
                session.call("destruct_array", array_handle=results)
    assert len(served & refused) >= 10
    check_that_it_still_works(session)
