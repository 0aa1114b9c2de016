//! Protobuf below the level of schemas, for messages that must pass through with unknown fields.

use byway_protocol::{Error, Result};
use prost::Message;
use prost::encoding::{self, DecodeContext, WireType};

/// One field of a message.
pub struct Field<'a> {
    pub number: u32,
    /// The whole field, with its key.
    pub encoded: &'a [u8],
    /// What follows the length, if the field has one.
    pub contents: Option<&'a [u8]>,
}

/// Decodes a message, naming it in the error.
pub fn decode<M: Message + Default>(what: &str, bytes: impl bytes::Buf) -> Result<M> {
    M::decode(bytes).map_err(|error| malformed(what, error))
}

/// Splits a message into its fields.
pub fn fields<'a>(what: &str, mut bytes: &'a [u8]) -> Result<Vec<Field<'a>>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let start = bytes;
        let (number, kind) = encoding::decode_key(&mut bytes).map_err(|e| malformed(what, e))?;
        let mut value = bytes;
        encoding::skip_field(kind, number, &mut bytes, DecodeContext::default())
            .map_err(|error| malformed(what, error))?;
        let contents = (kind == WireType::LengthDelimited)
            .then(|| encoding::decode_varint(&mut value).ok().map(|len| &value[..len as usize]));
        let encoded = &start[..start.len() - bytes.len()];
        fields.push(Field { number, encoded, contents: contents.flatten() });
    }
    Ok(fields)
}

/// Appends a length-delimited field.
pub fn put(number: u32, contents: &[u8], out: &mut Vec<u8>) {
    encoding::encode_key(number, WireType::LengthDelimited, out);
    encoding::encode_varint(contents.len() as u64, out);
    out.extend_from_slice(contents);
}

fn malformed(what: &str, error: prost::DecodeError) -> Error {
    Error::invalid(format!("malformed {what}: {error}"))
}
