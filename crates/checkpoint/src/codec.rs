//! A chunk's bytes in storage.
//!
//! Every chunk that byway writes is one zstd frame with its content checksum, which TensorStore
//! verifies under both versions of zarr. Unless compression is asked for, the frame is made of raw
//! blocks (RFC 8878, section 3.1.1.2), so that it costs one hash and no more.

use std::hash::Hasher;
use std::io::{self, BufRead, BufReader, Read, Write};

use byway_protocol::{Error, Result};
use twox_hash::XxHash64;

use crate::cast::Cast;
use crate::damaged;
use crate::storage::Span;

const MAGIC: [u8; 4] = 0xfd2f_b528u32.to_le_bytes();

/// The bit of a frame's descriptor that announces a checksum.
const HAS_CHECKSUM: u8 = 1 << 2;

/// The most that a block may hold.
const BLOCK_BYTES: usize = 128 << 10;

/// Holds the headers only. Larger reads go past it, straight into a shard.
const RAW_BUFFER_BYTES: usize = 4 << 10;

/// What a decompressor is handed at a time.
const INPUT_BYTES: usize = 512 << 10;

/// Writes a chunk as the type that `cast` gives, compressed if there is a level.
pub fn encode(
    chunk: &[u8],
    cast: Cast,
    zstd: Option<i32>,
    file: &mut impl Write,
) -> io::Result<()> {
    let len = (chunk.len() / cast.from.size() * cast.to.size()) as u64;
    let (blocks, mut scratch) =
        (chunk.chunks(BLOCK_BYTES / cast.to.size() * cast.from.size()), Vec::new());
    if let Some(level) = zstd {
        let mut encoder = zstd::Encoder::new(file, level)?;
        encoder.include_checksum(true)?;
        encoder.set_pledged_src_size(Some(len))?;
        for block in blocks {
            encoder.write_all(cast.apply(block, &mut scratch))?;
        }
        return encoder.finish().map(drop);
    }
    let (mut hasher, mut left) = (XxHash64::with_seed(0), len);
    file.write_all(&frame_header(len))?;
    for block in blocks {
        let block = cast.apply(block, &mut scratch);
        hasher.write(block);
        file.write_all(&block_header(left))?;
        file.write_all(block)?;
        left -= block.len() as u64;
    }
    file.write_all(&checksum(&hasher))
}

/// Eight bytes of content size, a checksum, and a window of one block.
fn frame_header(len: u64) -> Vec<u8> {
    let (descriptor, window) = (3 << 6 | HAS_CHECKSUM, (BLOCK_BYTES.ilog2() as u8 - 10) << 3);
    [&MAGIC[..], &[descriptor, window], &len.to_le_bytes()].concat()
}

/// The header of the next raw block, when so many bytes of the frame's content are left.
fn block_header(left: u64) -> [u8; 3] {
    let size = left.min(BLOCK_BYTES as u64);
    let [low, middle, high, ..] = (size << 3 | u64::from(size == left)).to_le_bytes();
    [low, middle, high]
}

fn checksum(hasher: &XxHash64) -> [u8; 4] {
    (hasher.finish() as u32).to_le_bytes()
}

/// A chunk's elements, which can only be read forwards.
pub struct Decoder {
    input: Input,
    len: u64,
    position: u64,
    /// Takes the bytes that are decoded only to get past them.
    skipped: Vec<u8>,
    /// Whether [`finish`](Self::finish) verifies what was read.
    pub has_checksum: bool,
}

enum Input {
    Plain(Span),
    Raw(RawFrame),
    Compressed(zstd::Decoder<'static, BufReader<BufReader<Span>>>),
}

/// A frame of raw blocks, past its header. libzstd would copy each byte twice more.
struct RawFrame {
    input: BufReader<Span>,
    hasher: XxHash64,
    left: u64,
    left_in_block: usize,
}

impl Decoder {
    /// For a chunk of `len` bytes, which is a zstd frame or else those bytes as they are.
    pub fn new(span: Span, is_frame: bool, len: u64) -> Result<Self> {
        let decoder = |input, has_checksum| Self {
            input,
            len,
            position: 0,
            skipped: Vec::new(),
            has_checksum,
        };
        if !is_frame {
            return match span.len {
                have if have == len => Ok(decoder(Input::Plain(span), false)),
                have => Err(undecodable(format_args!("it has {have} bytes, not {len}"))),
            };
        }
        let (header, stored) = (frame_header(len), span.len);
        let mut input = BufReader::with_capacity(RAW_BUFFER_BYTES, span);
        let start = input.fill_buf().map_err(failure)?;
        let has_checksum = start.get(MAGIC.len()).is_some_and(|flags| flags & HAS_CHECKSUM != 0);
        if start.starts_with(&header) && stored > len {
            input.consume(header.len());
            let hasher = XxHash64::with_seed(0);
            let frame = RawFrame { input, hasher, left: len, left_in_block: 0 };
            return Ok(decoder(Input::Raw(frame), true));
        }
        let input = BufReader::with_capacity(INPUT_BYTES.min(stored as usize).max(1), input);
        let stream = zstd::Decoder::with_buffer(input).map_err(failure)?;
        Ok(decoder(Input::Compressed(stream), has_checksum))
    }

    pub fn is_compressed(&self) -> bool {
        matches!(self.input, Input::Compressed(_))
    }

    /// `offset` must not be before the end of the last read.
    pub fn read(&mut self, offset: u64, into: &mut [u8]) -> Result<()> {
        if let Input::Plain(span) = &self.input {
            return span.read_at(offset, into);
        }
        self.skip_to(offset)?;
        self.next(into)
    }

    /// Reads the rest of a chunk that has a checksum, and verifies that.
    pub fn finish(mut self) -> Result<()> {
        if self.has_checksum {
            self.skip_to(self.len)?;
        }
        let rest: &mut dyn Read = match &mut self.input {
            Input::Raw(frame) => frame.end()?,
            Input::Compressed(stream) if self.position == self.len => stream,
            _ => return Ok(()),
        };
        match rest.read(&mut [0]).map_err(failure)? {
            0 => Ok(()),
            _ => Err(undecodable(format_args!("it holds more than {} bytes", self.len))),
        }
    }

    /// Decodes all of a chunk, for its errors alone.
    pub fn check(mut self) -> Result<()> {
        self.skip_to(self.len)?;
        self.finish()
    }

    fn skip_to(&mut self, offset: u64) -> Result<()> {
        let mut skipped = std::mem::take(&mut self.skipped);
        while self.position < offset {
            let len = (offset - self.position).min(BLOCK_BYTES as u64) as usize;
            skipped.resize(skipped.len().max(len), 0);
            self.next(&mut skipped[..len])?;
        }
        self.skipped = skipped;
        Ok(())
    }

    fn next(&mut self, into: &mut [u8]) -> Result<()> {
        match &mut self.input {
            Input::Plain(span) => span.read_at(self.position, into)?,
            Input::Raw(frame) => frame.read(into)?,
            Input::Compressed(stream) => stream.read_exact(into).map_err(failure)?,
        }
        self.position += into.len() as u64;
        Ok(())
    }
}

impl RawFrame {
    fn read(&mut self, mut into: &mut [u8]) -> Result<()> {
        while !into.is_empty() {
            if self.left_in_block == 0 {
                self.expect(block_header(self.left), "the header of a block is wrong")?;
                self.left_in_block = self.left.min(BLOCK_BYTES as u64) as usize;
            }
            let len = into.len().min(self.left_in_block);
            let part = into.split_off_mut(..len).expect("the part is no longer than the whole");
            self.input.read_exact(part).map_err(failure)?;
            self.hasher.write(part);
            self.left -= len as u64;
            self.left_in_block -= len;
        }
        Ok(())
    }

    /// Gives whatever follows the frame.
    fn end(&mut self) -> Result<&mut dyn Read> {
        self.expect(checksum(&self.hasher), "its checksum does not match")?;
        Ok(&mut self.input)
    }

    fn expect<const N: usize>(&mut self, expected: [u8; N], otherwise: &str) -> Result<()> {
        let mut found = [0; N];
        self.input.read_exact(&mut found).map_err(failure)?;
        if found == expected { Ok(()) } else { Err(undecodable(otherwise)) }
    }
}

/// Storage's own errors pass through a reader as they are.
fn failure(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(undecodable)
}

fn undecodable(why: impl std::fmt::Display) -> Error {
    damaged(format!("it is truncated or damaged: {why}"))
}

#[cfg(test)]
mod tests {
    use byway_array::DType;
    use proptest::prelude::*;

    use super::*;

    /// Lengths about the ends of blocks, and bytes that zstd can compress.
    fn any_chunk() -> impl Strategy<Value = Vec<u8>> {
        (0..3usize, 0..5usize, any::<u8>()).prop_map(|(blocks, rest, seed)| {
            let len = (blocks * BLOCK_BYTES + rest).saturating_sub(2).max(1);
            [seed, 1, 2, 3, 4, 5, 6].repeat(len.div_ceil(7))[..len].to_vec()
        })
    }

    fn frame(chunk: &[u8], zstd: Option<i32>) -> Vec<u8> {
        let mut frame = Vec::new();
        encode(chunk, Cast::new(DType::U8, DType::U8).unwrap(), zstd, &mut frame).unwrap();
        frame
    }

    fn byte_at(frame: Vec<u8>, len: usize, at: usize) -> Result<u8> {
        let mut byte = [0];
        let mut decoder = Decoder::new(Span::inline(frame.into()), true, len as u64)?;
        decoder.read(at as u64, &mut byte)?;
        decoder.finish().map(|()| byte[0])
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

        #[test]
        fn libzstd_and_we_read_what_we_wrote(chunk in any_chunk(), zstd in proptest::option::of(1..3), at: usize) {
            let (frame, at) = (frame(&chunk, zstd), at % chunk.len());
            prop_assert!(zstd::decode_all(&frame[..])? == chunk);
            prop_assert_eq!(byte_at(frame, chunk.len(), at)?, chunk[at]);
        }

        #[test]
        fn reading_one_byte_notices_damage_to_any_other(chunk in any_chunk(), at: usize, bit: usize, cut: bool) {
            let mut frame = frame(&chunk, None);
            // The header may change and still be a true one.
            let start = frame_header(0).len();
            let place = start + bit / 8 % (frame.len() - start);
            if cut { frame.truncate(place) } else { frame[place] ^= 1 << (bit % 8) }
            prop_assert!(byte_at(frame, chunk.len(), at % chunk.len()).is_err());
        }
    }

    #[test]
    fn no_flipped_bit_gives_another_value() {
        let chunk = b"one two one two one two one two";
        for zstd in [None, Some(1)] {
            let good = frame(chunk, zstd);
            for bit in 0..good.len() * 8 {
                let mut bad = good.clone();
                bad[bit / 8] ^= 1 << (bit % 8);
                for (at, &byte) in chunk.iter().enumerate() {
                    assert_eq!(byte_at(bad.clone(), chunk.len(), at).unwrap_or(byte), byte);
                }
            }
        }
    }
}
