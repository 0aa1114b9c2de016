//! The saver: the two operations that an observed program calls on each device.
//!
//! `python/byway/calibration/_lowering.py` emits the calls. Both have the attributes `sink`, `name`
//! and `indexed`. If `indexed` is not zero, the operand `index` has the shape of the tensor's leading
//! axes, and each of its elements gives a part of the tensor a name of its own.

mod frame;
mod staging;

use std::ffi::c_void;
use std::sync::Arc;

use crate::count::{Keys, channel_extremes};
use crate::launches::Launches;
use crate::sinks::{self, Sink, SinkId};
use crate::{Average, BIN_LIMITS, Bf16, Element, F16, Summary, count};
use frame::{Frame, Outcome};

pub use staging::use_driver;

/// A handler as XLA's C interface has it.
pub type Handler = unsafe extern "C" fn(*mut c_void) -> *mut c_void;

/// The handlers, under the names that programs call them by.
pub const HANDLERS: [(&str, Handler); 2] = [
    ("byway_calibration_count", frame::handler::<CountShard, false>),
    ("byway_calibration_end_batch", frame::handler::<EndBatch, false>),
];

/// The same for CUDA devices. They need [`use_driver`].
pub const STAGED_HANDLERS: [(&str, Handler); 2] = [
    ("byway_calibration_staged_count", frame::handler::<CountShard, true>),
    ("byway_calibration_staged_end_batch", frame::handler::<EndBatch, true>),
];

trait Operation {
    fn run(frame: &mut Frame<'_>) -> Outcome<()>;
}

/// Counts a shard, and gives its extremes as [`Keys`].
///
/// The operands are the shard; `index`; whether this device counts, which a replica does not; the
/// shard's extent on each axis without the NaNs that pad it; and its first channel. The attributes
/// `axis` and `channels` give the channel axis, or -1, and its whole length, and `bins` gives the
/// most bins of the histogram.
struct CountShard;

/// Adds a whole batch's extremes to the averages.
///
/// The operands are the maximum of the [`Keys`] of all shards; `index`; and whether this device is
/// the one to do it.
struct EndBatch;

/// Where a call's counts go.
enum Destination {
    Sink(Arc<Sink>),
    Launch(&'static Launches, i64, SinkId),
}

impl Operation for CountShard {
    fn run(frame: &mut Frame<'_>) -> Outcome<()> {
        let keys = if let Ok(values) = frame.operand::<f32>(0) {
            count_shard(frame, values)?
        } else if let Ok(values) = frame.operand::<Bf16>(0) {
            count_shard(frame, values)?
        } else {
            count_shard(frame, frame.operand::<F16>(0)?)?
        };
        frame.set_result(&keys)
    }
}

fn count_shard<T: Element>(frame: &Frame<'_>, values: &[T]) -> Outcome<Vec<Keys>> {
    let names = names(frame)?;
    let Some(sink) = Destination::of(frame)? else {
        return Ok(vec![Keys::NONE; names.len()]);
    };
    let (shape, extents) = (frame.shape(0)?, frame.operand::<i32>(3)?);
    let leading = frame.shape(1)?;
    if values.is_empty() || extents.len() != shape.len() || !shape.starts_with(&leading) {
        return Err("the shapes of its operands do not fit together");
    }
    let part_size = values.len() / names.len();
    let unpadded: usize = extents[leading.len()..].iter().map(|&extent| extent as usize).product();
    let axis = usize::try_from(frame.integer("axis")?).ok();
    if axis.is_some_and(|axis| !(leading.len()..shape.len()).contains(&axis)) {
        return Err("it has no such channel axis");
    }
    let (first_channel, channels) =
        (frame.scalar(4)? as usize, frame.integer("channels")? as usize);
    let num_bins = usize::try_from(frame.integer("bins")?).ok().filter(|n| BIN_LIMITS.contains(n));
    let num_bins = num_bins.ok_or("it has too few or too many bins")?;
    let count_part = |(name, part): (String, &[T])| {
        let mut summary = count(part, num_bins);
        if let Some(totals) = &mut summary.totals {
            totals.nan -= (part_size - unpadded) as u64;
        }
        if let Some(axis) = axis {
            let own = channel_extremes(part, shape[axis], shape[axis + 1..].iter().product());
            summary.channels = [vec![None; first_channel], own].concat();
            summary.channels.resize(channels, None);
        }
        let keys = Keys::of(summary.extremes);
        sink.add(name, summary);
        keys
    };
    Ok(names.into_iter().zip(values.chunks_exact(part_size)).map(count_part).collect())
}

impl Operation for EndBatch {
    fn run(frame: &mut Frame<'_>) -> Outcome<()> {
        let Some(sink) = Destination::of(frame)? else {
            return Ok(());
        };
        for (name, keys) in names(frame)?.into_iter().zip(frame.operand::<Keys>(0)?) {
            let average = keys.extremes().map(|batch| Average {
                min_sum: batch.min.into(),
                max_sum: batch.max.into(),
                batches: 1,
            });
            sink.add(name, Summary { average, ..Summary::default() });
        }
        Ok(())
    }
}

impl Destination {
    /// There is none if this device does not count, or the calibration has ended.
    fn of(frame: &Frame<'_>) -> Outcome<Option<Self>> {
        let id = SinkId(frame.integer("sink")? as u64);
        Ok(match (sinks::find(id), Launches::get()) {
            _ if frame.scalar(2) != Ok(1) => None,
            (Some(sink), _) => Some(Self::Sink(sink)),
            (None, Some(launches)) => Some(Self::Launch(launches, frame.run_id()?, id)),
            (None, None) => None,
        })
    }

    fn add(&self, name: String, summary: Summary) {
        match self {
            Self::Sink(sink) => sink.add(name, summary),
            Self::Launch(launches, launch, sink) => launches.add(*launch, *sink, name, summary),
        }
    }
}

fn names(frame: &Frame<'_>) -> Outcome<Vec<String>> {
    let (name, is_indexed) = (frame.text("name")?, frame.integer("indexed")? != 0);
    let full = |index| if is_indexed { format!("{name}[{index}]") } else { name.to_owned() };
    Ok(frame.operand::<i32>(1)?.iter().map(full).collect())
}
