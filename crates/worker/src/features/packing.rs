//! Packs this worker's shards of small arrays into one for each device, and unpacks them.

use std::sync::Arc;

use bytes::Bytes;
use byway_protocol::{Error, PackingTask, Result, decode};
use byway_transport::AlignedBuf;
use futures_util::future::BoxFuture;

use crate::buffers::table::missing;
use crate::{Context, Feature, Outcome, Platform, on_host_thread};

/// Packs and unpacks on a worker whose engines come from this platform.
pub struct Packing(pub Arc<dyn Platform>);

impl Feature for Packing {
    fn run(self: Arc<Self>, task: Context, body: Bytes) -> BoxFuture<'static, Result<Outcome>> {
        Box::pin(on_host_thread(self.0.clone(), move || {
            match decode(&body)? {
                PackingTask::Pack => pack(&task)?,
                PackingTask::Unpack => unpack(&task)?,
            }
            Ok(Outcome { outputs: vec![Vec::new(); task.outputs.len()], ..Outcome::default() })
        }))
    }
}

fn pack(task: &Context) -> Result<()> {
    let output = task.outputs.first().ok_or_else(missing)?;
    let shard = |&device| {
        let parts: Result<Vec<_>> = task.inputs.iter().map(|input| input.glance(device)).collect();
        Ok(AlignedBuf::copy_of(&parts?.concat())?.freeze())
    };
    task.sinks.put(0, output.devices.iter().map(shard).collect::<Result<_>>()?)
}

fn unpack(task: &Context) -> Result<()> {
    let (input, mut start) = (task.inputs.first().ok_or_else(missing)?, 0);
    let too_short = || Error::invalid("a pack is shorter than the arrays in it");
    for (number, output) in task.outputs.iter().enumerate() {
        let shard = |&device| {
            let pack = input.glance(device)?;
            let part = pack[start..].get(..output.spec.bytes()).ok_or_else(too_short)?;
            Ok(AlignedBuf::copy_of(part)?.freeze())
        };
        task.sinks.put(number, output.devices.iter().map(shard).collect::<Result<_>>()?)?;
        start += output.spec.bytes();
    }
    Ok(())
}
