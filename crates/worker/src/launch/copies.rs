//! Copies and reshards among this worker's own devices, which never pass through the host.
//!
//! The launch thread starts them in the controller's order, as it does launches. A GPU makes a copy
//! after the launches that it has queued, so one that started late could end up behind a collective
//! whose peer waits for that copy.

use std::sync::{Arc, Weak};
use std::time::Instant;

use byway_array::{DType, Region};
use byway_protocol::{Build, Origin, Result, Work};

use super::completion::{InFlight, Lane};
use super::{Launcher, wait_for_inputs};
use crate::buffers::buffer::{Buffer, Resident};
use crate::buffers::table::{Input, missing};
use crate::reporter::Reporter;
use crate::{Engine, EngineObject, NewShard, ShardPiece};

const NAME: &str = "a transfer";

/// A transfer whose input and output are all on this worker's devices.
pub struct DeviceCopy {
    pub reporter: Arc<Reporter>,
    input: Input,
    output: Weak<Buffer>,
    builds: Vec<Build>,
}

impl Launcher {
    /// Queues a task if it is a transfer that the devices can make themselves, and says so.
    pub fn try_copy(
        &self,
        reporter: &Arc<Reporter>,
        work: &Work,
        inputs: &[Input],
        outputs: &[Arc<Buffer>],
    ) -> bool {
        let (Work::Transfer { sends, builds }, [input], [output]) = (work, inputs, outputs) else {
            return false;
        };
        let spec = &output.port.spec;
        // A bitcast, which changes the type or the shape of whole shards, does not qualify.
        let is_local = |(origin, place): &(Origin, Region)| match origin {
            Origin::Local { device, region } => input.find(*device).is_ok_and(|(source, _)| {
                let from = &source.port.spec;
                let shape = region.as_ref().map_or(&from.shape, |region| &region.shape);
                source.is_on_device() && from.dtype == spec.dtype && *shape == place.shape
            }),
            Origin::Remote { .. } => false,
        };
        let qualifies = self.queues
            && sends.is_empty()
            && output.is_on_device()
            && output.bytes() > 0
            && spec.dtype != DType::String
            && builds.iter().flat_map(|build| &build.pieces).all(is_local)
            && self.has_room_for_boxes(input, output, builds);
        if qualifies {
            byway_spans::enter(reporter.op.0, byway_spans::Track::Transfer, "transfer");
            let (reporter, output) = (reporter.clone(), Arc::downgrade(output));
            let copy =
                DeviceCopy { reporter, input: input.clone(), output, builds: builds.clone() };
            self.state.lock().queue.push_back(super::Queued::Copy(copy));
        }
        qualifies
    }

    /// A reshard leaves the boxes that it has cut and sent beside its source and its result for a
    /// while. The way through the host takes no such memory.
    fn has_room_for_boxes(&self, input: &Input, output: &Buffer, builds: &[Build]) -> bool {
        let is_whole =
            |build: &Build| matches!(build.pieces[..], [(Origin::Local { region: None, .. }, _)]);
        let sources =
            input.shards().map(|(buffer, n)| (buffer.devices[n], buffer.port.spec.bytes()));
        let targets = output.devices.iter().map(|&device| (device, 2 * output.port.spec.bytes()));
        builds.iter().all(is_whole) || self.table.budget.fits_devices(sources.chain(targets))
    }

    pub(super) fn run_copy(&self, copy: DeviceCopy) -> Result<()> {
        let inputs = wait_for_inputs(&copy.reporter, std::slice::from_ref(&copy.input), false)?;
        let Some(output) = copy.output.upgrade() else {
            copy.reporter.succeed(Default::default(), &[]);
            return Ok(());
        };
        let (engine, began) = (self.epochs.engine(), Instant::now());
        let started =
            self.table.budget.admit(output.cost()).and_then(|()| copy.start(&engine, &output));
        if let Ok(array) = &started {
            let resident = Resident { engine: engine.clone(), array: array.clone() };
            output.start(resident, copy.reporter.ending.clone());
        }
        let (uplink, reporter) = (self.uplink.clone(), copy.reporter);
        let wait = Box::new(move || {
            let ended = started.and_then(|array| engine.wait_for_array(&array));
            ended.map_err(|error| uplink.blame(NAME, error))
        });
        let work = InFlight { lane: Lane::Copies(output.devices[0]), began, inputs, wait };
        self.completion.watch(work, move |outcome| _ = reporter.finish(outcome));
        Ok(())
    }
}

impl DeviceCopy {
    fn start(&self, engine: &Arc<dyn Engine>, output: &Buffer) -> Result<EngineObject> {
        let piece = |(origin, to): &(Origin, Region)| {
            let Origin::Local { device, region } = origin else { return Err(missing()) };
            let (buffer, shard) = self.input.find(*device)?;
            let (array, port) = (buffer.array(engine)?, buffer.port.clone());
            Ok(ShardPiece { array, shard, port, from: region.clone(), to: to.clone() })
        };
        let shard = |&device| {
            let build = self.builds.iter().find(|build| build.devices.contains(&device));
            let pieces = build.ok_or_else(missing)?.pieces.iter().map(piece);
            Ok(NewShard { device, pieces: pieces.collect::<Result<_>>()? })
        };
        engine.copy(&output.port, &output.devices.iter().map(shard).collect::<Result<Vec<_>>>()?)
    }
}
