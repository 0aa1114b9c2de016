//! Frames: the lengths of a header (4 bytes) and a payload (8), little-endian, then both.
//!
//! The top byte of the payload's length says what kind of frame it is. A large frame may be sent as
//! its prefix alone and then fragments of its bytes, between which urgent frames can pass.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use byway_protocol::{Code, Error, Result, decode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::AlignedBuf;

pub(crate) const PREFIX: usize = 12;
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
    let prefix = Prefix { kind: Kind::Whole, header: header as usize, payload };
    out[start..][..PREFIX].copy_from_slice(&prefix.encode());
}

/// Reads frames from a byte stream.
pub struct FrameReader<R> {
    reader: R,
    buffer: BytesMut,
    limit: u64,
    was_urgent: bool,
    /// The frame whose fragments are arriving.
    partial: Option<Partial>,
    /// The payload of the last message, if that came in fragments.
    assembled: Option<Bytes>,
}

impl<R: AsyncRead + Unpin> FrameReader<R> {
    /// A reader that refuses frames of more than `limit` bytes.
    pub fn new(reader: R, limit: u64) -> Self {
        let buffer = BytesMut::new();
        Self { reader, buffer, limit, was_urgent: false, partial: None, assembled: None }
    }

    /// Whether [`next`](Self::next) is sure to return without waiting.
    pub fn has_frame(&self) -> bool {
        self.buffer.len() >= PREFIX
            && Prefix::decode(&self.buffer).is_some_and(|prefix| {
                matches!(prefix.kind, Kind::Whole | Kind::Urgent)
                    && self.buffer.len() >= prefix.frame_bytes()
            })
    }

    /// Whether the last message was sent by [`Outbox::send_urgent`](crate::Outbox::send_urgent).
    pub fn was_urgent(&self) -> bool {
        self.was_urgent
    }

    /// The next frame. The end of the stream is an error. Not safe to cancel.
    pub async fn next<M: DeserializeOwned>(&mut self) -> Result<Frame<M>> {
        let (message, len) = self.message().await?;
        Ok(Frame { message, payload: self.payload(len).await? })
    }

    /// The next frame's message and the size of its payload, which must be read next.
    pub async fn message<M: DeserializeOwned>(&mut self) -> Result<(M, usize)> {
        loop {
            let Prefix { kind, header, payload } = self.prefix().await?;
            self.was_urgent = kind == Kind::Urgent;
            match (kind, self.partial.take()) {
                (Kind::Whole | Kind::Urgent, partial) => {
                    self.partial = partial;
                    self.fill(header).await?;
                    return Ok((decode(&self.buffer.split_to(header))?, payload));
                }
                (Kind::Fragmented, None) => {
                    let (header, payload) = (Filling::new(header)?, Filling::new(payload)?);
                    self.partial = Some(Partial { header, payload });
                }
                (Kind::Fragment, Some(mut partial)) => {
                    self.read_exact(partial.header.extend(header)?).await?;
                    self.read_exact(partial.payload.extend(payload)?).await?;
                    if partial.header.is_full() && partial.payload.is_full() {
                        let len = partial.payload.filled;
                        self.assembled = (len > 0).then(|| partial.payload.bytes.freeze());
                        return Ok((decode(&partial.header.bytes)?, len));
                    }
                    self.partial = Some(partial);
                }
                (Kind::Fragmented | Kind::Fragment, _) => return Err(malformed()),
            }
        }
    }

    /// Reads a payload of this size.
    pub async fn payload(&mut self, len: usize) -> Result<Bytes> {
        if len == 0 {
            return Ok(Bytes::new());
        }
        if let Some(bytes) = self.assembled.take() {
            return Ok(bytes);
        }
        let mut bytes = AlignedBuf::to_overwrite(len)?;
        self.read_exact(&mut bytes).await?;
        Ok(bytes.freeze())
    }

    /// Reads a payload straight to where it is needed. One that came in fragments is copied there.
    pub async fn payload_into(&mut self, place: &mut [u8]) -> Result<()> {
        let Some(bytes) = self.assembled.take() else { return self.read_exact(place).await };
        place.copy_from_slice(&bytes);
        Ok(())
    }

    async fn prefix(&mut self) -> Result<Prefix> {
        // Reading ahead into a fragment would cost a copy.
        if self.partial.is_some() && self.buffer.is_empty() {
            self.buffer.reserve(PREFIX);
            self.reader.read_buf(&mut (&mut self.buffer).limit(PREFIX)).await?;
        }
        self.fill(PREFIX).await?;
        let prefix = Prefix::decode(&self.buffer).ok_or_else(malformed)?;
        if (prefix.frame_bytes() - PREFIX) as u64 > self.limit {
            let message = format!("a frame is over the limit of {} bytes", self.limit);
            return Err(Error::new(Code::ResourceExhausted, message));
        }
        self.buffer.advance(PREFIX);
        Ok(prefix)
    }

    async fn read_exact(&mut self, place: &mut [u8]) -> Result<()> {
        let buffered = self.buffer.len().min(place.len());
        self.buffer.copy_to_slice(&mut place[..buffered]);
        self.reader.read_exact(&mut place[buffered..]).await?;
        Ok(())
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Whole,
    /// A whole frame that may have passed earlier ones.
    Urgent,
    /// Only the lengths of a frame, whose bytes follow in fragments.
    Fragmented,
    /// So many more bytes of that frame's header, and then of its payload.
    Fragment,
}

/// The first bytes of a frame.
#[derive(Clone, Copy)]
pub(crate) struct Prefix {
    pub kind: Kind,
    pub header: usize,
    pub payload: usize,
}

impl Prefix {
    const KIND_SHIFT: u32 = 56;

    /// Gives `None` for an unknown kind.
    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let (header, rest) = (bytes.get_u32_le() as usize, bytes.get_u64_le());
        let kinds = [Kind::Whole, Kind::Urgent, Kind::Fragmented, Kind::Fragment];
        let kind = *kinds.get((rest >> Self::KIND_SHIFT) as usize)?;
        Some(Self { kind, header, payload: (rest % (1 << Self::KIND_SHIFT)) as usize })
    }

    pub fn encode(self) -> [u8; PREFIX] {
        let mut bytes = [0; PREFIX];
        let mut out = &mut bytes[..];
        out.put_u32_le(self.header as u32);
        out.put_u64_le(self.payload as u64 | (self.kind as u64) << Self::KIND_SHIFT);
        bytes
    }

    pub fn frame_bytes(self) -> usize {
        PREFIX + self.header + self.payload
    }
}

struct Partial {
    header: Filling,
    payload: Filling,
}

struct Filling {
    bytes: AlignedBuf,
    filled: usize,
}

impl Filling {
    fn new(len: usize) -> Result<Self> {
        Ok(Self { bytes: AlignedBuf::to_overwrite(len)?, filled: 0 })
    }

    /// The place for the next bytes.
    fn extend(&mut self, len: usize) -> Result<&mut [u8]> {
        let place = self.bytes[self.filled..].get_mut(..len).ok_or_else(malformed)?;
        self.filled += len;
        Ok(place)
    }

    fn is_full(&self) -> bool {
        self.filled == self.bytes.len()
    }
}

fn malformed() -> Error {
    Error::invalid("malformed frame")
}
