//! Callbacks: the calls that a launch makes on each worker, and the client that answers them.
//!
//! A client gives each call its own answer, also where the arguments are equal, and the launch's
//! results depend on those answers. No call may reach the client twice.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use byway_controller::Event;
use byway_protocol::{
    CallSite, CallbackAnswer, CallbackMessage, CallbackQueueId, Callbacks, ControllerRequest, OpId,
    Result, SessionId, WorkerId, decode, encode, launch_id,
};

use crate::fabric;
use crate::scenario::HEARTBEAT_INTERVAL;
use crate::worker::Reporter;
use crate::world::World;

/// A launch, its worker, the call's place among those that it makes there, and its argument.
type CallBody = (OpId, WorkerId, u32, u64);

/// The calls of one launch on one worker, which it makes one after the other.
#[derive(Default)]
pub struct Caller {
    pub answers: Vec<u64>,
    /// The number of the request that it waits for.
    pub request: Option<u64>,
}

/// The calls that have reached the clients.
#[derive(Default)]
pub struct Calls {
    /// For each record, the attempt that called first.
    first_callers: BTreeMap<usize, OpId>,
    /// The argument of each, by its record, its worker and its place.
    made: BTreeMap<(usize, WorkerId, u32), Vec<u64>>,
    running: Vec<RunningCall>,
    /// The sessions that have had a call running during a pause.
    in_pause: BTreeSet<SessionId>,
}

struct RunningCall {
    queue: CallbackQueueId,
    number: u64,
    answer: CallbackAnswer,
    began: Instant,
    ends: Instant,
}

impl Caller {
    /// Makes the next call or takes its answer. Gives the outcome once there is nothing left to do.
    pub fn advance(
        &mut self,
        callbacks: &Callbacks,
        reporter: &Reporter,
        (worker, position): (WorkerId, u64),
        argument: u64,
    ) -> Option<Result<()>> {
        if let Some(number) = self.request {
            let answer = reporter.uplink.take_response(number)?;
            self.request = None;
            match answer {
                Ok(body) => self.answers.push(decode(&body).unwrap()),
                Err(error) => return Some(Err(error)),
            }
        }
        let place = self.answers.len() as u32;
        if place == callbacks.count {
            return Some(Ok(()));
        }
        let index = if has_equal_calls(callbacks) { 0 } else { place };
        let digest = u128::from(index) << 64 | u128::from(argument);
        let site = Some(CallSite { launch: launch_id(position), index, digest });
        let body: CallBody = (reporter.op, worker, place, argument);
        let call =
            ControllerRequest::Callback { queue: callbacks.queue, body: encode(&body), site };
        self.request = Some(reporter.uplink.ask(call));
        None
    }
}

impl Calls {
    /// When the oldest call that has no answer was made.
    pub fn oldest(&self) -> Option<Instant> {
        self.running.iter().map(|call| call.began).min()
    }

    pub fn has_run_in_pause(&self, session: SessionId) -> bool {
        self.in_pause.contains(&session) || self.is_running_in(session)
    }

    pub fn is_running_in(&self, session: SessionId) -> bool {
        self.running.iter().any(|call| call.queue == queue_of(session))
    }
}

impl World {
    pub fn deliver(&mut self, queue: CallbackQueueId, message: CallbackMessage) {
        let CallbackMessage::Call(number, body) = message else { return };
        let (op, worker, place, argument): CallBody = decode(&body).unwrap();
        let record = self.server.model.number(op).expect("only a launch calls back");
        let (model, fabric) = (&mut self.server.model, &mut self.fabric);
        let (session, first) = (model.records[record].session, model.records[record].op.unwrap());
        let callbacks = model.records[record].traits.callbacks.clone().unwrap();
        let has_finished = model.records[record].outcome == Some(Ok(()));
        let earlier = self.calls.made.entry((record, worker, place)).or_default();
        // Until its launch ends, nobody can tell a call with another argument from one more call.
        let is_new = !earlier.contains(&argument) && !has_finished;
        assert!(is_new, "an effect twice: call {place} of op {first} on worker {worker}");
        earlier.push(argument);
        // For the same reason, the rest of a launch's calls come before its replay can be rejected.
        if earlier.len() == 1 && *self.calls.first_callers.entry(record).or_insert(op) == op {
            self.sightings.see(session, argument);
        }
        fabric.counters.count("effect: callback run");
        let mut ends = self.server.now;
        if fabric.rng.u8(..10) == 0 {
            fabric.counters.count("effect: slow callback");
            ends += fabric.rng.u32(1..14) * HEARTBEAT_INTERVAL;
        }
        let body = encode(&answer(&callbacks, first, worker, place));
        let answer = CallbackAnswer { body, is_void: is_void(&callbacks) };
        self.calls.running.push(RunningCall {
            queue,
            number,
            answer,
            began: self.server.now,
            ends,
        });
    }

    /// Has a client answer one of its calls.
    pub fn answer_call(&mut self) -> bool {
        let running = &mut self.calls.running;
        let Some(index) = running.iter().position(|call| call.ends <= self.server.now) else {
            return false;
        };
        let RunningCall { queue, number, answer, .. } = running.swap_remove(index);
        self.calls.in_pause.extend(self.server.recovering.get(&SessionId(queue.0)));
        self.server.handle(Event::CallbackAnswered { queue, number, answer });
        true
    }
}

pub fn queue_of(session: SessionId) -> CallbackQueueId {
    CallbackQueueId(session.0)
}

/// What the client makes of a call of the launch that began as this op.
pub fn answer(callbacks: &Callbacks, op: OpId, worker: WorkerId, place: u32) -> u64 {
    match is_void(callbacks) {
        true => 0,
        false => fabric::digest(0, [&vec![op.0 << 8, u64::from(worker.0 << 16 | place << 8)]]),
    }
}

fn is_void(callbacks: &Callbacks) -> bool {
    callbacks.group & 1 == 1
}

fn has_equal_calls(callbacks: &Callbacks) -> bool {
    callbacks.group & 2 == 2
}
