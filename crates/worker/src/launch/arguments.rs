//! Turns buffers into the arrays that an engine takes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use byway_array::{DeviceId, MemoryKind, Region};
use byway_protocol::{Result, ShardLayout};

use crate::buffers::budget::MemoryBudget;
use crate::buffers::buffer::{Buffer, SETTLING};
use crate::buffers::host_copies;
use crate::buffers::table::{Input, Picks, missing};
use crate::launch::programs::LoadedProgram;
use crate::{Engine, EngineObject, NewShard, ShardPiece};

/// How long the tasks of a snapshot that has been dropped get to let go of its buffers.
const EVICTION_TIMEOUT: Duration = Duration::from_secs(5);

/// One array for each parameter. A donated one is a copy if anyone else still needs its memory.
/// Fails unless the budget has room for the launch and for all such copies.
pub fn gather(
    engine: &Arc<dyn Engine>,
    known: &LoadedProgram,
    args: &[Input],
    budget: &MemoryBudget,
    drain: &dyn Fn(),
) -> Result<Vec<EngineObject>> {
    let signature = &known.program.signature;
    let mut needed = known.growth;
    budget.admit(needed)?;
    if engine.queues() {
        host_copies::offload(
            engine,
            signature.donated.iter().filter_map(|&n| args.get(n as usize)),
        );
    }
    let mut donated = signature.donated.iter().peekable();
    let mut arrays = Vec::with_capacity(args.len());
    for ((arg, port), index) in args.iter().zip(&signature.parameters).zip(0..) {
        if arg.shards().count() != known.devices.len() {
            return Err(missing());
        }
        let is_donated = donated.next_if_eq(&&index).is_some();
        let copied = budget.cost(&port.spec).saturating_mul(known.devices.len() as u64);
        let with_copy = needed.saturating_add(copied);
        let mut admit_copy = |why: &str| {
            needed = with_copy;
            budget.admit(needed).map_err(|e| e.context(format_args!("argument {index} {why}")))
        };
        arrays.push(if arg.shards().any(|(buffer, _)| buffer.port.layout != port.layout) {
            admit_copy("is copied into another layout")?;
            rearrange(engine, port, arg)?
        } else if !is_donated {
            array(engine, port, arg, &|buffer| buffer.array(engine))?
        } else if is_shared(arg) && !is_given_up(arg, budget, with_copy) {
            admit_copy("is donated, but copied since a save or another array still needs it")?;
            budget.count_duplicate(if is_kept(arg) { 0 } else { copied });
            duplicate(engine, port, arg)?
        } else {
            // Bytes that a snapshot has kept are copied into the engine, and the others are moved.
            let is_copied = !budget.has_own_memory
                && arg.shards().any(|(buffer, _)| buffer.is_kept() && buffer.has_bytes());
            let must_move = is_copied && evicts(budget, with_copy);
            needed = if is_copied && !must_move { with_copy } else { needed };
            let eviction = must_move.then(|| Instant::now() + EVICTION_TIMEOUT);
            array(engine, port, arg, &|buffer| buffer.donate(engine, drain, eviction))?
        });
    }
    budget.note_peak(&known.devices, needed / known.devices.len().max(1) as u64);
    Ok(arrays)
}

fn array(
    engine: &Arc<dyn Engine>,
    port: &ShardLayout,
    arg: &Input,
    of: &dyn Fn(&Buffer) -> Result<EngineObject>,
) -> Result<EngineObject> {
    match &arg.0 {
        Picks::Whole(buffer) => of(buffer),
        Picks::Some(picks) => {
            let shards = picks.iter().map(|(buffer, shard)| Ok((of(buffer)?, *shard)));
            engine.assemble(&port.spec, &shards.collect::<Result<Vec<_>>>()?)
        }
    }
}

/// A copy in the port's layout, which the devices make themselves if they can.
fn rearrange(engine: &Arc<dyn Engine>, port: &ShardLayout, arg: &Input) -> Result<EngineObject> {
    let is_on_device = port.spec.memory == MemoryKind::Device
        && arg.shards().all(|(buffer, _)| buffer.is_on_device());
    if !engine.queues() || !is_on_device {
        return engine.import(port, &read(arg)?);
    }
    let whole = |(buffer, shard): (&Arc<Buffer>, usize)| {
        let (array, to) = (buffer.array(engine)?, Region::whole(&port.spec.shape));
        let piece = ShardPiece { array, shard, port: buffer.port.clone(), from: None, to };
        Ok(NewShard { device: buffer.devices[shard], pieces: vec![piece] })
    };
    engine.copy(port, &arg.shards().map(whole).collect::<Result<Vec<_>>>()?)
}

/// Bytes are copied straight into the engine. So is a result in host memory, which XLA's CPU
/// client refuses to copy because its layout names a memory space.
fn duplicate(engine: &Arc<dyn Engine>, port: &ShardLayout, arg: &Input) -> Result<EngineObject> {
    match port.spec.memory != MemoryKind::Device || arg.shards().all(|s| s.0.has_bytes()) {
        true => engine.import_writable(port, &read(arg)?, None),
        false => engine.duplicate(&array(engine, port, arg, &|buffer| buffer.array(engine))?),
    }
}

fn read(arg: &Input) -> Result<Vec<(DeviceId, Bytes)>> {
    arg.shards().map(|(buffer, shard)| Ok((buffer.devices[shard], buffer.read(shard)?))).collect()
}

fn is_kept(arg: &Input) -> bool {
    arg.shards().any(|(buffer, _)| buffer.is_kept())
}

/// Drops all snapshots if there is no room for so many bytes, and returns whether that was so.
fn evicts(budget: &MemoryBudget, needed: u64) -> bool {
    budget.admit(needed).inspect_err(|_| budget.shares.evict()).is_err()
}

/// Takes a shared argument away from a snapshot if there is no room for so many bytes, and returns
/// whether nobody else holds it then. Blocks.
fn is_given_up(arg: &Input, budget: &MemoryBudget, needed: u64) -> bool {
    if !is_kept(arg) || !evicts(budget, needed) {
        return false;
    }
    let end = Instant::now() + EVICTION_TIMEOUT;
    while is_shared(arg) && Instant::now() < end {
        std::thread::sleep(Duration::from_millis(5));
    }
    !is_shared(arg)
}

/// Whether the table, a task, another argument or a reader of its bytes holds one of its buffers,
/// once the copies to the host that are due have been made. Blocks.
fn is_shared(arg: &Input) -> bool {
    let is_shared = || match &arg.0 {
        Picks::Whole(buffer) => buffer.is_shared(1),
        Picks::Some(picks) => picks.iter().any(|(buffer, _)| {
            buffer.is_shared(picks.iter().filter(|pick| Arc::ptr_eq(&pick.0, buffer)).count())
        }),
    };
    is_shared() && {
        arg.shards().flat_map(|(buffer, _)| buffer.take_host_copies()).for_each(|c| c.finish());
        let _settled = SETTLING.write();
        is_shared()
    }
}
