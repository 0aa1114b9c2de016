//! Simulated uploads, downloads, transfers and features, by the rules of `crates/worker/src/tasks`.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use byway_array::{DeviceId, Region};
use byway_protocol::{
    Build, Error, OpId, Origin, Phase, Progress, Report, Result, SessionId, Work, WorkerId, decode,
    encode,
};

use crate::fabric::{self, Fabric, Value};
use crate::worker::{Input, Reporter, read_all};

/// The body of a feature task: a salt, and its workers. Each passes a digest on to the next.
pub type RingTask = (u64, Vec<WorkerId>);

pub struct Tasks {
    worker: WorkerId,
    /// In the order of their arrival.
    running: Vec<Running>,
    newest_in_lane: BTreeMap<(SessionId, u64), OpId>,
}

struct Running {
    reporter: Rc<Reporter>,
    lane: Option<(SessionId, u64)>,
    inputs: Vec<Input>,
    work: Work,
    chunks: BTreeMap<u32, Value>,
    /// `None` until its inputs are ready and its turn has come.
    exchange: Option<Exchange>,
}

#[derive(Default)]
struct Exchange {
    inputs: Vec<Vec<Value>>,
    unsent: Vec<(u64, Value)>,
    wanted: BTreeSet<(u64, WorkerId)>,
    /// Whether it comes no further until it is cancelled.
    is_hung: bool,
}

impl Tasks {
    pub fn new(worker: WorkerId) -> Self {
        Self { worker, running: Vec::new(), newest_in_lane: BTreeMap::new() }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    pub fn is_hung(&self) -> bool {
        self.running.iter().flat_map(|task| &task.exchange).any(|exchange| exchange.is_hung)
    }

    /// Of the tasks that have begun.
    pub fn progress(&self) -> impl Iterator<Item = Progress> {
        self.running.iter().filter_map(|task| {
            let phase =
                if task.exchange.as_ref()?.is_hung { Phase::Running } else { Phase::Waiting };
            Some(Progress { op: task.reporter.op, phase, steps: 0 })
        })
    }

    pub fn push(
        &mut self,
        reporter: Rc<Reporter>,
        session: SessionId,
        inputs: Vec<Input>,
        work: Work,
    ) {
        let op = reporter.op;
        let lane = match work {
            Work::Feature { lane: Some(lane), .. } => Some((session, lane)),
            _ => None,
        };
        let before = lane.and_then(|lane| self.newest_in_lane.insert(lane, op));
        assert!(before < Some(op), "the tasks of a lane came out of order");
        let chunks = BTreeMap::new();
        self.running.push(Running { reporter, lane, inputs, work, chunks, exchange: None });
    }

    pub fn feed(&mut self, op: OpId, part: u32, value: Value) {
        if let Some(task) = self.running.iter_mut().find(|task| task.reporter.op == op) {
            task.chunks.insert(part, value);
        }
    }

    pub fn cancel(&mut self, fabric: &mut Fabric, op: OpId, error: &Error) {
        if let Some(index) = self.running.iter().position(|task| task.reporter.op == op) {
            self.running.remove(index).end(fabric, Err(error.clone()));
        }
    }

    /// Takes any one task a step on, unless all are blocked.
    pub fn step(&mut self, fabric: &mut Fabric) -> bool {
        let count = self.running.len();
        let first = fabric.rng.usize(..count.max(1));
        (0..count).any(|n| self.advance(fabric, (first + n) % count))
    }

    fn advance(&mut self, fabric: &mut Fabric, index: usize) -> bool {
        let lane = self.running[index].lane;
        let has_turn = lane.is_none() || self.running[..index].iter().all(|t| t.lane != lane);
        let task = &mut self.running[index];
        let op = task.reporter.op;
        let outcome = match &mut task.exchange {
            None => match read_all(&task.inputs, false) {
                Some(Ok(inputs)) if has_turn => {
                    let mut exchange = task.begin(self.worker, inputs);
                    exchange.is_hung = matches!(task.work, Work::Feature { .. })
                        && fabric.recovers
                        && fabric.draw_hang("task hung");
                    fabric.pieces.extend(exchange.wanted.iter().map(|w| ((op, w.0), None)));
                    task.exchange = Some(exchange);
                    let Err(error) = fabric.draw_fault(op) else { return true };
                    Err(error)
                }
                Some(Err(error)) => Err(error),
                _ => return false,
            },
            Some(Exchange { is_hung: true, .. }) => return false,
            Some(Exchange { unsent, wanted, .. }) => {
                let asked =
                    unsent.iter().position(|(tag, _)| fabric.pieces.contains_key(&(op, *tag)));
                if let Some((tag, piece)) = asked.map(|position| unsent.remove(position)) {
                    fabric.counters.count("piece fetched");
                    fabric.pieces.insert((op, tag), Some(piece));
                    return true;
                }
                let missing =
                    || wanted.iter().filter(|(tag, _)| fabric.pieces[&(op, *tag)].is_none());
                if missing().any(|(_, sender)| fabric.crashed[sender.index()]) {
                    Err(fabric::broken_connection())
                } else if missing().next().is_some() || !unsent.is_empty() {
                    return false;
                } else {
                    let Some(values) = task.values(fabric) else { return false };
                    fabric.draw_fault(op).map(|()| values)
                }
            }
        };
        self.running.remove(index).end(fabric, outcome);
        true
    }
}

impl Running {
    fn begin(&self, worker: WorkerId, inputs: Vec<Vec<Value>>) -> Exchange {
        let mut exchange = Exchange { inputs, ..Exchange::default() };
        match &self.work {
            Work::Transfer { sends, builds } => {
                for send in sends {
                    let piece = self.cut(&exchange, send.device, &send.region);
                    exchange.unsent.push((send.tag, piece));
                }
                for (origin, _) in builds.iter().flat_map(|build| &build.pieces) {
                    if let Origin::Remote { worker, tag } = *origin {
                        exchange.wanted.insert((tag, worker));
                    }
                }
            }
            Work::Feature { body, .. } => {
                let (salt, ring): RingTask = decode(body).unwrap();
                let digest = fabric::digest(salt, exchange.inputs.iter().flatten());
                let before = predecessor(&ring, worker);
                exchange.unsent.push((worker.0.into(), vec![digest]));
                exchange.wanted.insert((before.0.into(), before));
            }
            Work::Upload { .. } | Work::Download { .. } | Work::Snapshot(_) => {}
        }
        exchange
    }

    /// The values of all its output shards, unless an upload still lacks a part.
    fn values(&self, fabric: &Fabric) -> Option<Vec<Value>> {
        let exchange = self.exchange.as_ref()?;
        let piece = |tag| fabric.pieces[&(self.reporter.op, tag)].clone().unwrap();
        let mut values = Vec::new();
        for (index, outputs) in self.reporter.outputs.iter().enumerate() {
            for output in outputs {
                let device = output.name.device;
                values.push(match &self.work {
                    Work::Upload { parts } => {
                        let part = parts.iter().find(|part| part.devices.contains(&device));
                        self.chunks.get(&part.unwrap().number)?.clone()
                    }
                    Work::Transfer { builds, .. } => {
                        let build = builds.iter().find(|build| build.devices.contains(&device));
                        self.build(exchange, build.expect("no build"), output.len, piece)
                    }
                    Work::Feature { .. } => {
                        let digest = piece(exchange.wanted.first().unwrap().0)[0];
                        fabric::result(digest, index, Some(device), output.len)
                    }
                    Work::Download { .. } | Work::Snapshot(_) => panic!("it has an output"),
                });
            }
        }
        Some(values)
    }

    fn build(
        &self,
        exchange: &Exchange,
        build: &Build,
        len: usize,
        fetched: impl Fn(u64) -> Value,
    ) -> Value {
        let mut shard = vec![0; len];
        for (origin, place) in &build.pieces {
            let piece = match origin {
                Origin::Local { device, region } => self.cut(exchange, *device, region),
                Origin::Remote { tag, .. } => fetched(*tag),
            };
            shard[span(place)].copy_from_slice(&piece);
        }
        shard
    }

    fn cut(&self, exchange: &Exchange, device: DeviceId, region: &Option<Region>) -> Value {
        let shard = self.inputs[0].iter().position(|shard| shard.name.device == device);
        let value = &exchange.inputs[0][shard.expect("a shard was freed too early")];
        value[region.as_ref().map_or(0..value.len(), span)].to_vec()
    }

    fn end(self, fabric: &mut Fabric, outcome: Result<Vec<Value>>) {
        let (op, exchange) = (self.reporter.op, self.exchange.unwrap_or_default());
        exchange.wanted.iter().for_each(|(tag, _)| drop(fabric.pieces.remove(&(op, *tag))));
        match outcome {
            Err(error) => self.reporter.fail(error),
            Ok(values) => {
                if let Work::Download { .. } = self.work {
                    let shard = exchange.inputs[0].first().expect("a shard was freed too early");
                    self.reporter.uplink.report(Report::Offer(op, 0), encode(shard));
                }
                self.reporter.succeed(fabric, values);
            }
        }
    }
}

/// The worker before this one in a feature's ring.
pub fn predecessor(ring: &[WorkerId], worker: WorkerId) -> WorkerId {
    let position = ring.iter().position(|&member| member == worker).unwrap();
    ring[(position + ring.len() - 1) % ring.len()]
}

pub fn span(region: &Region) -> std::ops::Range<usize> {
    region.origin[0]..region.origin[0] + region.shape[0]
}
