//! A simulated worker's part in keeping, mirroring and restoring buffers, by the rules of
//! `crates/worker/src/tasks/snapshot.rs`.
//!
//! As on a CPU, keeping a buffer copies nothing. The share pins the memory of the buffer's shards.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use byway_protocol::{
    Code, ControllerRequest, Digest, Error, Holder, KeepReply, KeptId, OpId, Report, Result,
    SessionId, Share, ShareChunk, ShareCopy, SnapshotWork, WorkerId, decode, digest, encode,
};

use crate::fabric::{self, Fabric, Value};
use crate::worker::{Input, Memory, Reporter, State, Uplink};

pub struct Shares {
    worker: WorkerId,
    /// A task opens a place when its command arrives, and fills it later.
    places: BTreeMap<KeptId, BTreeMap<Digest, Vec<Memory>>>,
    running: Vec<Running>,
}

struct Running {
    reporter: Rc<Reporter>,
    session: SessionId,
    step: Step,
}

enum Step {
    Keep(KeptId, Vec<Input>),
    /// The copies that have yet to be made.
    Mirror(Vec<Transit>),
    Restore(Vec<Option<Share>>),
}

struct Transit {
    copy: ShareCopy,
    is_outgoing: bool,
    /// The number of its request to the other holder, once that has been made.
    request: Option<u64>,
}

impl Shares {
    pub fn new(worker: WorkerId) -> Self {
        Self { worker, places: BTreeMap::new(), running: Vec::new() }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub fn push(
        &mut self,
        reporter: Rc<Reporter>,
        session: SessionId,
        inputs: Vec<Input>,
        work: SnapshotWork,
    ) {
        let mut open = |id| _ = self.places.entry(id).or_default();
        let step = match work {
            SnapshotWork::Keep(first) => {
                (0..inputs.len()).for_each(|n| open(first.nth(n)));
                Step::Keep(first, inputs)
            }
            SnapshotWork::Mirror { sends, fetches, folder } => {
                let is_file = |copy: &ShareCopy| matches!(copy.peer, Holder::Storage(_));
                assert!(folder.is_some() || !sends.iter().chain(&fetches).any(is_file));
                fetches.iter().for_each(|copy| open(copy.share.id));
                let transit =
                    |is_outgoing| move |copy| Transit { copy, is_outgoing, request: None };
                let sends = sends.into_iter().map(transit(true));
                Step::Mirror(sends.chain(fetches.into_iter().map(transit(false))).collect())
            }
            SnapshotWork::Restore(shares) => Step::Restore(shares),
        };
        self.running.push(Running { reporter, session, step });
    }

    pub fn cancel(&mut self, op: OpId, error: &Error) {
        for task in self.running.extract_if(.., |task| task.reporter.op == op) {
            task.reporter.fail(error.clone());
        }
    }

    pub fn forget(&mut self, ids: &[KeptId]) {
        ids.iter().for_each(|id| drop(self.places.remove(id)));
    }

    /// Drops all shares, as a worker does whose arrays need the memory. Returns whether it had any.
    pub fn evict(&mut self, uplink: &Uplink) -> bool {
        let had_any = !std::mem::take(&mut self.places).is_empty();
        if had_any {
            uplink.report(Report::Evicted, Default::default());
        }
        had_any
    }

    /// Takes any one task a step on, unless all are blocked.
    pub fn step(&mut self, fabric: &mut Fabric) -> bool {
        let count = self.running.len();
        let first = if count > 1 { fabric.rng.usize(..count) } else { 0 };
        (0..count).map(|n| (first + n) % count).any(|index| {
            let mut task = self.running.remove(index);
            let has_moved = self.advance(fabric, &mut task).unwrap_or_else(|error| {
                task.reporter.fail(error);
                true
            });
            if !task.reporter.is_answered() {
                self.running.insert(index, task);
            }
            has_moved
        })
    }

    fn advance(&mut self, fabric: &mut Fabric, task: &mut Running) -> Result<bool> {
        let Running { reporter, session, step } = task;
        match step {
            Step::Keep(first, inputs) => {
                if inputs.iter().flatten().any(|shard| shard.read(false).is_none()) {
                    return Ok(false);
                }
                fabric.draw_fault(reporter.op)?;
                let keep = |(n, input)| self.keep(fabric, first.nth(n), input);
                let shares = inputs.iter().enumerate().map(keep).collect();
                let cost = Duration::from_micros(fabric.rng.u64(..200));
                reporter.reply(fabric, Vec::new(), encode(&KeepReply { shares, cost }));
            }
            Step::Mirror(transits) if transits.is_empty() => {
                fabric.draw_fault(reporter.op)?;
                reporter.succeed(fabric, Vec::new());
            }
            Step::Mirror(transits) => {
                let unasked = |all: &[Transit]| all.iter().filter(|t| t.request.is_none()).count();
                let before = unasked(transits);
                for index in 0..transits.len() {
                    if self.copy(fabric, reporter, *session, &mut transits[index])? {
                        transits.remove(index);
                        return Ok(true);
                    }
                }
                return Ok(unasked(transits) < before);
            }
            Step::Restore(shares) => {
                fabric.draw_fault(reporter.op)?;
                let values = shares.iter().flatten().map(|&share| self.find(share));
                let values = values.collect::<Result<Vec<_>>>()?.concat();
                assert_eq!(values.len(), reporter.outputs.iter().flatten().count());
                fabric.counters.count("recovery: share restored");
                reporter.succeed(fabric, values);
            }
        }
        Ok(true)
    }

    /// An input that has failed is passed over.
    fn keep(&mut self, fabric: &Fabric, id: KeptId, input: &Input) -> Option<(Digest, u64)> {
        let values = input.iter().map(|shard| shard.read(false)?.ok());
        let values = values.collect::<Option<Vec<_>>>().filter(|values| !values.is_empty())?;
        let digest = digest(&encode(&values));
        self.put(Share { id, digest }, input.iter().map(|shard| shard.memory.clone()).collect());
        Some((digest, values.iter().map(|value| fabric.bytes(value)).sum()))
    }

    /// Returns whether this worker's part in the copy is done.
    fn copy(
        &mut self,
        fabric: &mut Fabric,
        reporter: &Reporter,
        session: SessionId,
        transit: &mut Transit,
    ) -> Result<bool> {
        let ShareCopy { share, peer, tag, .. } = transit.copy;
        let (key, uplink) = ((reporter.op, tag), &reporter.uplink);
        let chunk = ShareChunk { session, share, piece: 0, number: 0 };
        let received: Vec<Value> = match (peer, transit.is_outgoing, transit.request) {
            (Holder::Storage(_), true, _) => {
                let name = share.file_name(peer).unwrap();
                fabric.folder.write((self.worker, fabric.now), name, self.find(share)?)?;
                fabric.counters.count("folder: share written");
                return Ok(true);
            }
            (Holder::Storage(_), false, _) if self.find(share).is_ok() => return Ok(true),
            (Holder::Storage(_), false, _) => {
                fabric.counters.count("folder: share read");
                let name = share.file_name(peer).unwrap();
                fabric.folder.read((self.worker, fabric.now), session, &name)?
            }
            (Holder::Worker(_), true, _) => {
                let values = self.find(share)?;
                let Some(wanted) = fabric.mirrored.get_mut(&key) else { return Ok(false) };
                *wanted = Some(values);
                return Ok(true);
            }
            (Holder::Worker(sender), false, _) => match fabric.mirrored.entry(key).or_default() {
                Some(values) => std::mem::take(values),
                None if fabric.crashed[sender.index()] => return Err(fabric::broken_connection()),
                None => {
                    transit.request = Some(tag.into());
                    return Ok(false);
                }
            },
            (Holder::Controller, is_outgoing, None) => {
                transit.request = Some(uplink.ask(match is_outgoing {
                    true => ControllerRequest::Deposit(chunk, encode(&self.find(share)?)),
                    false => ControllerRequest::Withdraw(chunk),
                }));
                return Ok(false);
            }
            (Holder::Controller, is_outgoing, Some(number)) => {
                match uplink.take_response(number).transpose()? {
                    Some(bytes) if !is_outgoing => decode(&bytes).unwrap(),
                    response => return Ok(response.is_some()),
                }
            }
        };
        assert!(digest(&encode(&received)) == share.digest, "a wrong value in {share:?}");
        fabric.counters.count("recovery: share mirrored");
        let memory = |value| Rc::new(RefCell::new(State::Settled(Ok(value))));
        self.put(share, received.into_iter().map(memory).collect());
        Ok(true)
    }

    fn put(&mut self, share: Share, shards: Vec<Memory>) {
        if let Some(place) = self.places.get_mut(&share.id) {
            place.entry(share.digest).or_insert(shards);
        }
    }

    fn find(&self, share: Share) -> Result<Vec<Value>> {
        let shards = self.places.get(&share.id).and_then(|place| place.get(&share.digest));
        let read = |memory: &Memory| memory.borrow().read(false).expect("it was ready");
        shards.ok_or_else(dropped)?.iter().map(read).collect()
    }
}

pub fn dropped() -> Error {
    Error::new(Code::FailedPrecondition, "a part of the snapshot has been dropped")
}
