//! Has a C compiler compare our structs and constants with the header of the installed jaxlib.

use std::mem::offset_of;
use std::process::Command;

use super::*;

/// C conditions that hold if each field has the offset and size of the C field that it names. The
/// struct's size is compared by `==`, or by `<=` if it has only the leading fields.
macro_rules! layout {
    ($ours:ident $size:tt $theirs:literal { $($field:ident: $name:expr),+ $(,)? }) => {{
        // Does not compile if a field is left out.
        let _ = |$ours { $($field: _),+ }: $ours| ();
        let mut conditions = vec![
            format!("{} {} sizeof({})", size_of::<$ours>(), stringify!($size), $theirs),
            format!("{} == _Alignof({})", align_of::<$ours>(), $theirs),
        ];
        $(
            let size = size_of_field(|ours: &$ours| &ours.$field);
            conditions.extend(field($theirs, $name, offset_of!($ours, $field), size));
        )+
        conditions
    }};
}

/// Stands for the two C fields of a [`Header`].
const HEADER: &str = "struct_size and extension_start";

/// Stands for C fields that only take room.
const UNUSED: &str = "";

#[test]
fn the_structs_are_laid_out_as_in_jaxlibs_header() {
    let structs = [
        layout!(CallFrame <= "XLA_FFI_CallFrame" {
            header: HEADER, api: "api", context: "ctx", stage: "stage",
            operands: "args", results: "rets", attributes: "attrs",
        }),
        layout!(Extension == "XLA_FFI_Metadata_Extension" {
            size: "extension_base.struct_size", kind: "extension_base.type",
            next: "extension_base.next", metadata: "metadata",
        }),
        layout!(Metadata <= "XLA_FFI_Metadata" {
            size: "struct_size", version: "api_version", traits: "traits",
        }),
        layout!(Version == "XLA_FFI_Api_Version" {
            header: HEADER, major: "major_version", minor: "minor_version",
        }),
        layout!(Api <= "XLA_FFI_Api" {
            header: HEADER, version: "api_version", private: "internal_api",
            create_error: "XLA_FFI_Error_Create", read_error: "XLA_FFI_Error_GetDetails",
            destroy_error: "XLA_FFI_Error_Destroy", register_handler: "XLA_FFI_Handler_Register",
            get_stream: "XLA_FFI_Stream_Get", unused: UNUSED, get_run_id: "XLA_FFI_RunId_Get",
        }),
        layout!(GetRunId == "XLA_FFI_RunId_Get_Args" {
            header: HEADER, context: "ctx", run_id: "run_id",
        }),
        layout!(OldError == "XLA_FFI_Error_Destroy_Args" { header: HEADER, error: "error" }),
        layout!(GetStream == "XLA_FFI_Stream_Get_Args" {
            header: HEADER, context: "ctx", stream: "stream",
        }),
        layout!(NewError == "XLA_FFI_Error_Create_Args" {
            header: HEADER, message: "message", code: "errc",
        }),
        layout!(Buffers == "XLA_FFI_Args" {
            header: HEADER, count: "size", kinds: "types", buffers: "args",
        }),
        layout!(Buffers == "XLA_FFI_Rets" {
            header: HEADER, count: "size", kinds: "types", buffers: "rets",
        }),
        layout!(Buffer == "XLA_FFI_Buffer" {
            header: HEADER, dtype: "dtype", data: "data", rank: "rank", dimensions: "dims",
        }),
        layout!(Attributes == "XLA_FFI_Attrs" {
            header: HEADER, count: "size", kinds: "types", names: "names", values: "attrs",
        }),
        layout!(Scalar == "XLA_FFI_Scalar" { dtype: "dtype", value: "value" }),
        layout!(Span == "XLA_FFI_ByteSpan" { data: "ptr", length: "len" }),
    ];
    assert_in_c(&structs.concat());
}

#[test]
fn the_constants_have_the_values_in_jaxlibs_header() {
    let constants = [
        (VERSION.0, "== XLA_FFI_API_MAJOR"),
        (VERSION.1, "<= XLA_FFI_API_MINOR"),
        (METADATA_EXTENSION, "== XLA_FFI_Extension_Metadata"),
        (SCALAR_ATTRIBUTE, "== XLA_FFI_AttrType_SCALAR"),
        (STRING_ATTRIBUTE, "== XLA_FFI_AttrType_STRING"),
        (INVALID_ARGUMENT, "== XLA_FFI_Error_Code_INVALID_ARGUMENT"),
        (S64, "== XLA_FFI_DataType_S64"),
        (i32::DTYPE, "== XLA_FFI_DataType_S32"),
        (Keys::DTYPE, "== XLA_FFI_DataType_S32"),
        (F16::DTYPE, "== XLA_FFI_DataType_F16"),
        (f32::DTYPE, "== XLA_FFI_DataType_F32"),
        (Bf16::DTYPE, "== XLA_FFI_DataType_BF16"),
    ];
    assert_in_c(&constants.map(|(ours, theirs)| format!("{ours} {theirs}")));
}

#[test]
#[should_panic(expected = "0 == offsetof(XLA_FFI_ByteSpan, len)")]
fn a_field_in_the_wrong_place_is_named() {
    assert_in_c(&layout!(Span == "XLA_FFI_ByteSpan" { data: "len", length: "ptr" }));
}

fn field(of: &str, name: &str, offset: usize, size: usize) -> Vec<String> {
    if name == UNUSED {
        return Vec::new();
    }
    if name != HEADER {
        return vec![
            format!("{offset} == offsetof({of}, {name})"),
            format!("{size} == sizeof((({of} *)0)->{name})"),
        ];
    }
    let parts = [
        ("struct_size", offset_of!(Header, size), size_of_field(|h: &Header| &h.size)),
        (
            "extension_start",
            offset_of!(Header, extension),
            size_of_field(|h: &Header| &h.extension),
        ),
    ];
    parts.into_iter().flat_map(|(name, at, size)| field(of, name, offset + at, size)).collect()
}

fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

fn assert_in_c(conditions: &[String]) {
    let mut source = String::from("#include <xla/ffi/api/c_api.h>\n");
    source.extend(conditions.iter().map(|holds| format!("_Static_assert({holds}, {holds:?});\n")));
    let file = tempfile::NamedTempFile::with_suffix(".c").unwrap();
    std::fs::write(&file, source).unwrap();
    let flags = ["-std=c11", "-fsyntax-only", "-I", &include_folder()];
    output_of(Command::new("cc").args(flags).arg(file.path()));
}

/// That of the jaxlib in the Python that `make` builds for.
fn include_folder() -> String {
    let default = concat!(env!("CARGO_MANIFEST_DIR"), "/../../.venv/bin/python");
    let python = std::env::var_os("PYO3_PYTHON").unwrap_or_else(|| default.into());
    let script = "import jaxlib; print(jaxlib.__path__[0], end='/include')";
    output_of(Command::new(python).args(["-c", script]))
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
