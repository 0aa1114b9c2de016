//! One worker's share of one pack.

use std::borrow::Cow;

use byway_array::{DType, DeviceId, Region, Shape, Strided, copy_strided};
use byway_protocol::{Error, Result, WorkerId};
use serde::{Deserialize, Serialize};

use crate::Arithmetic;

/// What one worker sends, computes and receives for one pack.
#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerPlan {
    /// The shards that it reads, each as the number of one of the task's inputs and a device.
    pub reads: Vec<(usize, DeviceId)>,
    /// For each of its output shards, in the order of the task's outputs and then of their devices,
    /// the buffer that is its value. Equal shards share one.
    pub results: Vec<usize>,
    pub(crate) arithmetic: Arithmetic,
    pub(crate) dtype: DType,
    /// The size of each buffer.
    pub(crate) buffers: Vec<usize>,
    /// Its terms for other owners, as windows of the shards that it reads.
    pub(crate) offers: Vec<Offer>,
    pub(crate) batches: Vec<Batch>,
    pub(crate) receipts: Vec<Receipt>,
}

/// A message for another worker: these windows, one after the other.
#[derive(Debug, Serialize, Deserialize)]
pub struct Offer {
    pub tag: u64,
    pub windows: Vec<Window>,
}

/// Parts that this worker owns, which cost one message from and one to each other worker.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    pub fetches: Vec<(WorkerId, u64)>,
    /// The terms of each part, and the size of its result.
    pub parts: Vec<(Vec<Term>, usize)>,
    /// Where this worker needs the results, which lie one after the other.
    pub places: Vec<Place>,
    /// The results for other workers.
    pub offers: Vec<Offer>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Term {
    /// In a shard that this worker reads.
    Local(Window),
    /// In one of the batch's messages.
    Fetched(Window),
}

/// The results of another owner's batch.
#[derive(Debug, Serialize, Deserialize)]
pub struct Receipt {
    pub from: WorkerId,
    pub tag: u64,
    pub places: Vec<Place>,
}

/// An offset in some results, and the window of a buffer that they fill from there.
pub type Place = (usize, Window);

/// A box of elements in one of a list of byte strings.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Window {
    pub source: usize,
    pub offset: usize,
    pub bytes: usize,
    /// Its shape and its strides in bytes, unless it has no gaps.
    pub gaps: Option<Box<(Shape, Vec<usize>)>>,
}

impl Offer {
    /// Appends a window, as part of the last one if it begins where that ends.
    pub fn push(&mut self, window: Window) {
        match self.windows.last_mut() {
            Some(last)
                if (last.source, last.offset + last.bytes) == (window.source, window.offset)
                    && last.gaps.is_none()
                    && window.gaps.is_none() =>
            {
                last.bytes += window.bytes;
            }
            _ => self.windows.push(window),
        }
    }
}

impl Window {
    pub fn dense(source: usize, offset: usize, bytes: usize) -> Self {
        Self { source, offset, bytes, gaps: None }
    }

    /// A region of an array, in the shard that holds `shard` of it.
    pub fn of(source: usize, region: &Region, shard: &Region, element: usize) -> Self {
        let view = Strided::region(&region.within(shard), &shard.shape, element);
        let (offset, bytes) = (view.offset, region.shape.elements() * element);
        let has_gaps = !view.is_contiguous(&region.shape, element);
        let gaps = has_gaps.then(|| Box::new((region.shape.clone(), view.strides)));
        Self { source, offset, bytes, gaps }
    }

    /// Whether it is the whole of a source of this size.
    pub fn is_all_of(&self, size: usize) -> bool {
        (self.offset, self.bytes) == (0, size) && self.gaps.is_none()
    }

    /// Its elements as dense bytes.
    pub fn read<'a>(&self, sources: &'a [impl AsRef<[u8]>]) -> Result<Cow<'a, [u8]>> {
        let source = sources.get(self.source).ok_or_else(outside)?.as_ref();
        let Some((shape, element, view)) = self.view() else {
            let bytes = source.get(self.offset..).and_then(|rest| rest.get(..self.bytes));
            return bytes.map(Cow::Borrowed).ok_or_else(outside);
        };
        if self.bytes > source.len() {
            return Err(outside());
        }
        let (mut dense, to) = (vec![0; self.bytes], Strided::dense(shape, element));
        copy_strided(shape, element, (source, &view), (&mut dense, &to))?;
        Ok(dense.into())
    }

    /// Sets its elements from the start of `dense`.
    pub fn write(&self, target: &mut [u8], dense: &[u8]) -> Result<()> {
        let dense = dense.get(..self.bytes).ok_or_else(outside)?;
        let Some((shape, element, view)) = self.view() else {
            let place = target.get_mut(self.offset..).and_then(|rest| rest.get_mut(..self.bytes));
            return place.map(|place| place.copy_from_slice(dense)).ok_or_else(outside);
        };
        Ok(copy_strided(shape, element, (dense, &Strided::dense(shape, element)), (target, &view))?)
    }

    fn view(&self) -> Option<(&Shape, usize, Strided)> {
        let (shape, strides) = self.gaps.as_deref()?;
        let view = Strided { offset: self.offset, strides: strides.clone() };
        Some((shape, self.bytes.checked_div(shape.elements())?, view))
    }
}

pub fn outside() -> Error {
    Error::invalid("a part of a reduction lies outside its buffer")
}
