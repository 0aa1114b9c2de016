"""Every protobuf number in byway's source equals that in the installed jaxlib."""

import re

import jaxlib_schema
import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet
from grpc_tools import protoc
from harness import ROOT

CRATES = ROOT / "crates"

# Our types that differ from the original, and read all its values alike or all that we accept.
STAND_INS = {
    "int32": {"enum"},
    "bytes": {"message", "string"},
    "uint32": {"int32", "int64"},
}


@pytest.fixture(scope="module")
def schema():
    return jaxlib_schema.load()


def kind(field):
    return FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()


def check_field(original, name, number, our_kind, is_repeated):
    """Returns the field of `original` that ours stands for."""
    field = original.fields_by_name.get(name)
    assert field, f"{original.full_name} has no field {name}"
    assert (number, is_repeated) == (field.number, field.is_repeated), field.full_name
    assert kind(field) in {our_kind, *STAND_INS.get(our_kind, ())}, field.full_name
    return field


def check_message(ours, original, checked):
    if (ours.full_name, original.full_name) in checked:
        return
    checked.add((ours.full_name, original.full_name))
    for field in ours.fields:
        theirs = check_field(original, field.name, field.number, kind(field), field.is_repeated)
        if field.message_type:
            check_message(field.message_type, theirs.message_type, checked)


def all_messages(scope):
    for message in scope.values():
        yield message.full_name
        yield from all_messages(message.nested_types_by_name)


@pytest.mark.parametrize("folder", ["ifrt/proto", "worker/proto"])
def test_our_proto_files_are_a_subset_of_jaxlibs(schema, folder, tmp_path):
    sources, compiled = sorted((CRATES / folder).glob("*.proto")), tmp_path / "set.pb"
    names = [source.name for source in sources]
    assert protoc.main(["protoc", f"-I{CRATES / folder}", f"-o{compiled}", *names]) == 0
    pool = jaxlib_schema.pool_of(FileDescriptorSet.FromString(compiled.read_bytes()).file, names)
    checked, declared = set(), set()
    for source in sources:
        file = pool.FindFileByName(source.name)
        declared.update(all_messages(file.message_types_by_name))
        for original, name in re.findall(r"// mirrors (\S+)\nmessage (\w+)", source.read_text()):
            ours = file.message_types_by_name[name]
            check_message(ours, schema.FindMessageTypeByName(original), checked)
        for service in file.services_by_name.values():
            for ours in service.methods:
                theirs = schema.FindServiceByName(service.full_name).methods_by_name[ours.name]
                assert ours.client_streaming == theirs.client_streaming, ours.name
                assert ours.server_streaming == theirs.server_streaming, ours.name
                check_message(ours.input_type, theirs.input_type, checked)
                check_message(ours.output_type, theirs.output_type, checked)
    assert declared and declared == {ours for ours, _ in checked}


def test_every_request_of_the_protocol_is_known(schema):
    source = (CRATES / "ifrt/proto/service.proto").read_text()
    requests = schema.FindMessageTypeByName("xla.ifrt.proxy.IfrtRequest").oneofs_by_name["request"]
    assert {field.name for field in requests.fields} == set(re.findall(r"(\w+_request) =", source))


def test_dtypes_have_the_numbers_of_xla_and_ifrt(schema):
    source = (CRATES / "array/src/dtype.rs").read_text()
    rows = re.findall(r'(\w+): "\w+", \d+, xla (-?\d+), ifrt (\d+);', source)
    numbers = {name.upper().replace("BOOL", "PRED"): (int(x), int(i)) for name, x, i in rows}
    xla = schema.FindEnumTypeByName("xla.PrimitiveType").values_by_name
    expected = {
        name: (xla[name].number if name in xla else -1, value.number)
        for value in schema.FindEnumTypeByName("xla.ifrt.DTypeProto.Kind").values
        if (name := value.name.removeprefix("KIND_")) not in ("UNSPECIFIED", "OPAQUE")
    }
    assert numbers == expected


@pytest.mark.parametrize(
    ("path", "roots"),
    [
        ("python/src/hlo.rs", {"Module": "xla.HloModuleProto", "Layout": "xla.LayoutProto"}),
        ("python/src/platform.rs", {"GlobalTopology": "xla.GlobalTopologyProto"}),
    ],
)
def test_the_prost_structs_of_the_engine_are_subsets_of_jaxlibs(schema, path, roots):
    pattern = r"#\[derive\([^)]*Message[^)]*\)\]\n(?:pub )?struct (\w+) \{(.*?)\n\}"
    unchecked = dict(re.findall(pattern, (CRATES / path).read_text(), re.DOTALL))

    def check(name, original):
        body = unchecked.pop(name, "")
        pattern = r'#\[prost\((\w+)(.*)tag = "(\d+)"\)\]\s+(\w+): (?:\w+<)?(\w+)'
        fields = re.findall(pattern, body)
        assert len(fields) == body.count("#[prost")
        for our_kind, flags, number, field, inner in fields:
            theirs = check_field(original, field, int(number), our_kind, "repeated" in flags)
            if our_kind == "message":
                check(inner, theirs.message_type)

    for name, original in roots.items():
        assert name in unchecked
        check(name, schema.FindMessageTypeByName(original))
    assert not unchecked


@pytest.mark.parametrize(
    ("path", "constant", "original"),
    [
        ("ifrt/src/options.rs", "BUILD_OPTIONS", "CompileOptionsProto.executable_build_options"),
        ("ifrt/src/options.rs", "OVERRIDES", "CompileOptionsProto.env_option_overrides"),
        ("ifrt/src/options.rs", "DEBUG_OPTIONS", "ExecutableBuildOptionsProto.debug_options"),
        (
            "ifrt/src/options.rs",
            "DEVICE_ASSIGNMENT",
            "ExecutableBuildOptionsProto.device_assignment",
        ),
        ("ifrt/src/hlo_sharding.rs", "REPLICATED", "OpSharding.REPLICATED"),
        ("ifrt/src/hlo_sharding.rs", "MAXIMAL", "OpSharding.MAXIMAL"),
        ("ifrt/src/hlo_sharding.rs", "OTHER", "OpSharding.OTHER"),
        (
            "ifrt/src/request.rs",
            "DONATE_INPUT",
            "ifrt.proto.ArrayCopySemantics.ARRAY_COPY_SEMANTICS_DONATE_INPUT",
        ),
        ("python/src/hlo.rs", "TUPLE", "PrimitiveType.TUPLE"),
    ],
)
def test_a_constant_has_the_number_of_its_original(schema, path, constant, original):
    (number,) = re.findall(rf"const {constant}: \w+ = (\d+);", (CRATES / path).read_text())
    scope, name = f"xla.{original}".rsplit(".", 1)
    try:
        members = schema.FindEnumTypeByName(scope).values_by_name
    except KeyError:
        message = schema.FindMessageTypeByName(scope)
        members = {**message.fields_by_name, **message.enum_values_by_name}
    assert int(number) == members[name].number


def test_exactly_the_debug_options_that_name_a_path_or_ask_for_a_dump_are_dropped(schema):
    source = (CRATES / "ifrt/src/options.rs").read_text()
    (listed,) = re.findall(r"DROPPED_DEBUG_OPTIONS: &\[u32\] = &\[(.*?)\]", source, re.DOTALL)
    fields = schema.FindMessageTypeByName("xla.DebugOptions").fields_by_number

    def touches_files(field):
        places = r"_(path|file|files|filename|dir|directory|folder|load)(_|$)"
        is_text = field.type == FieldDescriptor.TYPE_STRING
        return "_dump" in field.name or (is_text and re.search(places, field.name))

    dropped = {fields[int(number)].name for number in re.findall(r"\d+", listed)}
    assert dropped == {field.name for field in fields.values() if touches_files(field)}


def test_all_debug_options_that_are_maps_are_put_in_order(schema):
    source = (CRATES / "ifrt/src/options.rs").read_text()
    (listed,) = re.findall(r"DEBUG_MAPS: [^=]* = \[(.*?)\]", source, re.DOTALL)
    fields = schema.FindMessageTypeByName("xla.DebugOptions").fields
    maps = {f.number for f in fields if f.message_type and f.message_type.GetOptions().map_entry}
    assert {int(number) for number in re.findall(r"\d+", listed)} == maps
