//! The body of a `HostBufferStore` call, read without a copy.
//!
//! A gRPC library would join each message in a buffer of its own first.

use bytes::{Buf, Bytes};
use byway_protocol::{Error, Result};

/// A byte that says whether a message is compressed, and four for its size.
const PREFIX: usize = 5;

/// The key of `HostBufferChunk.data`, which is the message's one field.
const DATA_KEY: u8 = 0x0a;

/// The most bytes that the size of a field in a message of under 4 GiB takes.
const LONGEST_SIZE: usize = 5;

/// Takes the body in any pieces, and gives the stretches of them that are the buffer's.
#[derive(Default)]
pub struct StoreBody {
    /// What has come of the bytes before a message's data.
    head: Vec<u8>,
    /// How much of its data has yet to come.
    missing: usize,
}

impl StoreBody {
    /// Appends the buffer's bytes in the next piece to `data`.
    pub fn take(&mut self, mut piece: Bytes, data: &mut Vec<Bytes>) -> Result<()> {
        while !piece.is_empty() {
            if self.missing > 0 {
                let stretch = piece.split_to(self.missing.min(piece.len()));
                self.missing -= stretch.len();
                data.push(stretch);
                continue;
            }
            self.head.push(piece.get_u8());
            if let Some(size) = data_size(&self.head)? {
                self.head.clear();
                self.missing = size;
            }
        }
        Ok(())
    }
}

/// The size of the data that follows, once the head is whole.
fn data_size(head: &[u8]) -> Result<Option<usize>> {
    let Some((&[compression, a, b, c, d], field)) = head.split_first_chunk::<PREFIX>() else {
        return Ok(None);
    };
    let message = u32::from_be_bytes([a, b, c, d]) as usize;
    let foreign = || Error::invalid("a chunk of a host buffer holds something other than its data");
    match field {
        _ if compression != 0 => Err(Error::invalid("a chunk of a host buffer is compressed")),
        [] => Ok((message == 0).then_some(0)),
        [DATA_KEY, size @ ..] if size.len() <= LONGEST_SIZE && field.len() <= message => {
            if size.last().is_none_or(|byte| byte & 0x80 != 0) {
                return Ok(None);
            }
            let size = prost::decode_length_delimiter(size).ok();
            size.filter(|&size| size == message - field.len()).map(Some).ok_or_else(foreign)
        }
        _ => Err(foreign()),
    }
}
