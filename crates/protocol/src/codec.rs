//! The encoding of all messages.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Encodes a value.
pub fn encode(value: &impl Serialize) -> Bytes {
    postcard::to_stdvec(value).expect("our messages are serializable").into()
}

/// Decodes what [`encode`] made.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes)
        .map_err(|error| Error::invalid(format!("malformed message: {error}")))
}
