//! Reads a worker's shards. Memory beyond the shards is a few blocks for each thread, however
//! large the chunks are.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use byway_array::{Region, Strided, copy_strided};
use byway_protocol::{Error, Result};
use byway_transport::AlignedBuf;
use parking_lot::Mutex;

use crate::cast::Cast;
use crate::codec::Decoder;
use crate::storage::Tuning;
use crate::stored::{Catalog, Stored};
use crate::zarr::Metadata;
use crate::{Io, Load, Wanted, grid};

/// Threads share a chunk that is no zstd frame in bands of about this size.
const BAND_BYTES: usize = 16 << 20;

struct Array<'a> {
    wanted: &'a Wanted,
    stored: Stored<'a>,
    cast: Cast,
}

/// Whole rows of a shard.
struct Rows<'a> {
    region: Region,
    bytes: &'a mut [u8],
}

#[derive(Default)]
struct Scratch {
    stored: Vec<u8>,
    cast: Vec<u8>,
}

/// For each array, the bytes of each of its shards. Replicas share theirs.
pub fn load(location: &str, load: &Load, io: Arc<Io>) -> Result<Vec<Vec<Bytes>>> {
    let arrays = Mutex::new(vec![Vec::new(); load.arrays.len()]);
    load_in_batches(location, load, io, usize::MAX, |n, shards| {
        arrays.lock()[n] = shards;
        Ok(())
    })?;
    Ok(arrays.into_inner())
}

/// Like [`load`], but hands each array to `take` with its position, and keeps none. A batch is one
/// array, or as many as fit `batch_bytes`. One is read while the one before it is being taken.
pub fn load_in_batches(
    location: &str,
    load: &Load,
    io: Arc<Io>,
    batch_bytes: usize,
    take: impl Fn(usize, Vec<Bytes>) -> Result<()> + Sync,
) -> Result<()> {
    let catalog = Catalog::open(location, load.source, io.clone())?;
    let tuning = &catalog.folder.tuning;
    let arrays = io.map(tuning.readers, &load.arrays, |wanted| {
        Array::open(&catalog, wanted).map_err(|error| blame(wanted, error))
    })?;
    let (mut batches, mut filled) = (Vec::<Range<usize>>::new(), 0usize);
    for (n, array) in arrays.iter().enumerate() {
        let bytes =
            array.distinct().map(|region| array.bytes_of(region)).fold(0, usize::saturating_add);
        filled = filled.saturating_add(bytes);
        match batches.last_mut() {
            Some(batch) if filled <= batch_bytes => batch.end += 1,
            _ => {
                batches.push(n..n + 1);
                filled = bytes;
            }
        }
    }
    let reading = Mutex::new(());
    io.map(2, batches, |batch| {
        let turn = reading.lock();
        let read = read_batch(&arrays[batch.clone()], &io, tuning)?;
        drop(turn);
        batch.zip(read).try_for_each(|(n, shards)| {
            io.check().and_then(|()| take(n, shards)).map_err(|e| blame(&load.arrays[n], e))
        })
    })?;
    Ok(())
}

fn read_batch(arrays: &[Array<'_>], io: &Io, tuning: &Tuning) -> Result<Vec<Vec<Bytes>>> {
    let mut buffers = arrays.iter().map(Array::allocate).collect::<Result<Vec<_>>>()?;
    let mut jobs = Vec::new();
    for (array, shards) in arrays.iter().zip(&mut buffers) {
        io.request(shards.iter().map(|shard| shard.1.len()).sum());
        jobs.extend(array.bands(shards).map(|band| (array, band)));
    }
    io.share(tuning.readers, jobs, |jobs| {
        let mut scratch = Scratch::default();
        for (array, mut band) in jobs {
            array.fill(&mut band, tuning, &mut scratch).map_err(|e| blame(array.wanted, e))?;
        }
        Ok(())
    })?;
    let spread = |(array, read): (&Array<'_>, Vec<(&Region, AlignedBuf)>)| {
        let read = Vec::from_iter(read.into_iter().map(|(region, bytes)| (region, bytes.freeze())));
        let of = |region| read.iter().find(|shard| shard.0 == region).map(|shard| shard.1.clone());
        array.wanted.shards.iter().map(|region| of(region).expect("it was read")).collect()
    };
    Ok(arrays.iter().zip(buffers).map(spread).collect())
}

fn blame(wanted: &Wanted, error: Error) -> Error {
    error.context(format_args!("array {:?}", wanted.name))
}

impl<'a> Array<'a> {
    fn open(catalog: &'a Catalog, wanted: &'a Wanted) -> Result<Self> {
        let stored = catalog.array(&wanted.name)?;
        let (have, want) = (&stored.metadata.shape, &wanted.shape);
        if have != want && !(wanted.resize && have.len() == want.len()) {
            let message = format!("it is stored with shape {have:?}, but {want:?} was asked for");
            return Err(Error::invalid(message));
        }
        Ok(Self { wanted, cast: Cast::new(stored.metadata.dtype, wanted.dtype)?, stored })
    }

    fn distinct(&self) -> impl Iterator<Item = &'a Region> {
        let shards = &self.wanted.shards;
        shards.iter().enumerate().filter(|(n, shard)| !shards[..*n].contains(shard)).map(|s| s.1)
    }

    fn bytes_of(&self, region: &Region) -> usize {
        region.shape.elements() * self.wanted.dtype.size()
    }

    /// A buffer for each distinct region.
    fn allocate(&self) -> Result<Vec<(&'a Region, AlignedBuf)>> {
        self.distinct().map(|r| Ok((r, AlignedBuf::zeroed(self.bytes_of(r))?))).collect()
    }

    /// Cuts the shards along their first axis, so that no two bands need one zstd frame.
    fn bands<'b>(
        &self,
        shards: &'b mut [(&Region, AlignedBuf)],
    ) -> impl Iterator<Item = Vec<Rows<'b>>> + use<'b> {
        let Metadata { chunk, zstd, dtype, .. } = &self.stored.metadata;
        let mut bands: BTreeMap<usize, Vec<Rows<'b>>> = BTreeMap::new();
        for (region, buffer) in shards.iter_mut().filter(|shard| !shard.1.is_empty()) {
            let (Some(&first), Some(&rows)) = (region.origin.first(), region.shape.first()) else {
                bands.entry(0).or_default().push(Rows { region: region.clone(), bytes: buffer });
                continue;
            };
            let height = match zstd {
                Some(_) => chunk[0],
                None => {
                    (BAND_BYTES / (chunk.elements() / chunk[0] * dtype.size())).clamp(1, chunk[0])
                }
            };
            let (row_bytes, mut rest) = (buffer.len() / rows, &mut buffer[..]);
            for band in first / height..(first + rows).div_ceil(height) {
                let (mut origin, mut dims) = (region.origin.clone(), region.shape.to_vec());
                origin[0] = first.max(band * height);
                dims[0] = (first + rows).min((band + 1) * height) - origin[0];
                let bytes = rest.split_off_mut(..dims[0] * row_bytes).expect("the rows are there");
                let region = Region { origin, shape: grid::shape(dims) };
                bands.entry(band).or_default().push(Rows { region, bytes });
            }
        }
        bands.into_values()
    }

    fn fill(&self, band: &mut [Rows<'_>], tuning: &Tuning, scratch: &mut Scratch) -> Result<()> {
        let Metadata { shape, chunk, .. } = &self.stored.metadata;
        let whole = Region::whole(shape);
        let present = band.iter().filter_map(|rows| rows.region.intersect(&whole));
        let chunks: BTreeSet<_> = present.flat_map(|r| grid::overlapping(&r, chunk)).collect();
        chunks.iter().try_for_each(|index| {
            self.stored
                .decode(index, |decoder| self.read_chunk(index, decoder, band, tuning, scratch))
        })
    }

    fn read_chunk(
        &self,
        index: &[usize],
        mut decoder: Decoder,
        band: &mut [Rows<'_>],
        tuning: &Tuning,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let Metadata { shape, chunk, dtype, .. } = &self.stored.metadata;
        let (cell, size) = (grid::cell(index, chunk), dtype.size());
        let inside = cell.intersect(&Region::whole(shape)).expect("the chunk is in the array");
        let overlaps = band.iter().filter_map(|rows| rows.region.intersect(&inside));
        let needed = overlaps.reduce(|a, b| grid::hull(&a, &b)).expect("the chunk is needed");
        let needed = grid::bridge(needed.within(&cell), chunk, tuning.gap / size);
        let run = grid::run_shape(&needed.shape, chunk, tuning.block / size);
        for mut piece in grid::tiles(needed, run) {
            let offset = (grid::position(&piece.origin, chunk) * size) as u64;
            piece.origin.iter_mut().zip(&cell.origin).for_each(|(at, base)| *at += base);
            self.read_piece(&piece, &inside, band, scratch, |into| decoder.read(offset, into))?;
        }
        decoder.finish()
    }

    /// Reads one run of a chunk, of which only what is `inside` belongs to the array.
    fn read_piece(
        &self,
        piece: &Region,
        inside: &Region,
        band: &mut [Rows<'_>],
        scratch: &mut Scratch,
        mut read: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let Some(present) = piece.intersect(inside) else { return Ok(()) };
        let (len, size) = (piece.shape.elements() * self.cast.from.size(), self.cast.to.size());
        let targets = band.iter_mut().filter_map(|rows| {
            let part = rows.region.intersect(&present)?;
            let view = Strided::region(&part.within(&rows.region), &rows.region.shape, size);
            Some((part, view, &mut *rows.bytes))
        });
        match &mut targets.collect::<Vec<_>>()[..] {
            [] => Ok(()),
            [(part, view, bytes)]
                if self.cast.is_identity()
                    && part == piece
                    && view.is_contiguous(&part.shape, size) =>
            {
                read(&mut bytes[view.offset..][..len])
            }
            targets => {
                scratch.stored.resize(len, 0);
                read(&mut scratch.stored)?;
                let source = self.cast.apply(&scratch.stored, &mut scratch.cast);
                targets.iter_mut().try_for_each(|(part, view, bytes)| {
                    let from = Strided::region(&part.within(piece), &piece.shape, size);
                    Ok(copy_strided(&part.shape, size, (source, &from), (bytes, view))?)
                })
            }
        }
    }
}
