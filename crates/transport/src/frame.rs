//! Frames: the lengths of a header (4 bytes) and a payload (8), little-endian, then both.

use bytes::{Buf, Bytes, BytesMut};
use byway_protocol::{Code, Error, Result, decode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::AlignedBuf;

const PREFIX: usize = 12;
const READ_BYTES: usize = 64 << 10;

/// A message and the array bytes that came with it.
#[derive(Debug)]
pub struct Frame<M> {
    /// The decoded header.
    pub message: M,
    /// Aligned for XLA, and empty for most messages.
    pub payload: Bytes,
}

/// Appends all of a frame but its payload, which must follow and have `payload` bytes.
pub fn encode_frame(message: &impl Serialize, payload: usize, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend_from_slice(&[0; PREFIX]);
    postcard::to_io(message, &mut *out).expect("our messages are serializable");
    let header = u32::try_from(out.len() - start - PREFIX).expect("programs are under 4 GiB");
    out[start..][..4].copy_from_slice(&header.to_le_bytes());
    out[start + 4..][..8].copy_from_slice(&(payload as u64).to_le_bytes());
}

/// Reads frames from a byte stream.
pub struct FrameReader<R> {
    reader: R,
    buffer: BytesMut,
    limit: u64,
}

impl<R: AsyncRead + Unpin> FrameReader<R> {
    /// A reader that refuses frames of more than `limit` bytes.
    pub fn new(reader: R, limit: u64) -> Self {
        Self { reader, buffer: BytesMut::new(), limit }
    }

    /// Whether [`next`](Self::next) would return without waiting.
    pub fn has_frame(&self) -> bool {
        self.buffer.len() >= PREFIX && {
            let (header, payload) = self.lengths();
            (self.buffer.len() - PREFIX) as u64 >= payload.saturating_add(header as u64)
        }
    }

    /// The next frame. The end of the stream is an error. Not safe to cancel.
    pub async fn next<M: DeserializeOwned>(&mut self) -> Result<Frame<M>> {
        let (message, len) = self.message().await?;
        Ok(Frame { message, payload: self.payload(len).await? })
    }

    /// The next frame's message and the size of its payload, which must be read next.
    pub async fn message<M: DeserializeOwned>(&mut self) -> Result<(M, usize)> {
        self.fill(PREFIX).await?;
        let (header, payload) = self.lengths();
        if payload.saturating_add(header as u64) > self.limit {
            let message = format!("a frame is over the limit of {} bytes", self.limit);
            return Err(Error::new(Code::ResourceExhausted, message));
        }
        self.buffer.advance(PREFIX);
        self.fill(header).await?;
        Ok((decode(&self.buffer.split_to(header))?, payload as usize))
    }

    /// Reads a payload of this size.
    pub async fn payload(&mut self, len: usize) -> Result<Bytes> {
        if len == 0 {
            return Ok(Bytes::new());
        }
        let mut bytes = AlignedBuf::to_overwrite(len)?;
        self.payload_into(&mut bytes).await?;
        Ok(bytes.freeze())
    }

    /// Reads a payload straight to where it is needed.
    pub async fn payload_into(&mut self, place: &mut [u8]) -> Result<()> {
        let buffered = self.buffer.len().min(place.len());
        self.buffer.copy_to_slice(&mut place[..buffered]);
        self.reader.read_exact(&mut place[buffered..]).await?;
        Ok(())
    }

    fn lengths(&self) -> (usize, u64) {
        let mut prefix = &self.buffer[..PREFIX];
        (prefix.get_u32_le() as usize, prefix.get_u64_le())
    }

    async fn fill(&mut self, len: usize) -> Result<()> {
        while self.buffer.len() < len {
            self.buffer.reserve(READ_BYTES);
            if self.reader.read_buf(&mut self.buffer).await? == 0 {
                return Err(Error::new(Code::Unavailable, "the connection closed"));
            }
        }
        Ok(())
    }
}
