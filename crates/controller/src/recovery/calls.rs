//! Logs the answers of a launch's callbacks, and gives them again in a replay without the client.
//!
//! The workers of a launch call in any order, so a call is known by its worker and the hash of its
//! arguments. Equal calls are told apart by their order.

use bytes::Bytes;
use byway_protocol::{
    CallSite, CallbackAnswer, Code, Digest, Error, OpId, Result, SessionId, WorkerId,
};
use rustc_hash::FxHashMap;

use crate::{Controller, RecoveryMode};

/// What a logged call counts for, beside its answer.
const CALL_BYTES: u64 = 128;

/// The calls of one launch.
#[derive(Default)]
pub struct Calls {
    /// With how many of them the present attempt has made.
    answers: FxHashMap<(WorkerId, Digest), (Vec<Answer>, usize)>,
    /// The answer of each callback that returns nothing, by its number.
    void: FxHashMap<u32, Bytes>,
}

enum Answer {
    /// The client is running the call with this number.
    Awaited(u64),
    Given(Bytes),
}

/// Where in the log an answer belongs.
#[derive(Clone, Copy)]
pub struct CallRecord {
    session: SessionId,
    pub entry: OpId,
    worker: WorkerId,
    site: CallSite,
    position: usize,
}

/// What the log knows of a call.
pub enum Recall {
    /// The client is not to hear of it.
    Answered(Result<Bytes>),
    /// The client is running it already, under this number.
    Running(u64),
    New(Option<CallRecord>),
}

impl Calls {
    pub fn is_empty(&self) -> bool {
        self.answers.is_empty()
    }

    /// Begins another attempt.
    pub fn rewind(&mut self) {
        self.answers.values_mut().for_each(|(_, made)| *made = 0);
    }

    /// Whether an earlier attempt has made a call that the present one has not.
    pub fn has_unrepeated(&self) -> bool {
        self.answers.values().any(|(answers, made)| *made < answers.len())
    }
}

impl Controller {
    /// If the call is new, the client will know it by `number`.
    pub(crate) fn recall(&mut self, worker: WorkerId, site: CallSite, number: u64) -> Recall {
        let ended = || Recall::Answered(Err(Error::new(Code::Cancelled, "its launch has failed")));
        let Some(&id) = self.recovery.calling.get(&site.launch) else { return ended() };
        let (session, mode) = (self.ops.live[&id].session, self.config.recovery.mode);
        let fits = self.recovery.held_bytes + CALL_BYTES <= self.config.recovery.memory;
        let is_repeat = self.first_attempt(id) != id;
        let Some(entry) = self.live_entry(id) else {
            // It has failed for good, and the record of its earlier calls has gone with its entry.
            return if is_repeat { ended() } else { Recall::New(None) };
        };
        if entry.is_withheld() {
            return ended();
        }
        let (first, label, has_finished) = (entry.id, entry.label.clone(), entry.has_finished);
        let (rare, key) = (entry.rare(), (worker, site.digest));
        let known =
            rare.calls.answers.get_mut(&key).filter(|(answers, made)| *made < answers.len());
        if let Some((answers, made)) = known {
            *made += 1;
            return match &answers[*made - 1] {
                Answer::Awaited(number) => Recall::Running(*number),
                Answer::Given(answer) => Recall::Answered(Ok(answer.clone())),
            };
        }
        if has_finished {
            let void =
                rare.calls.void.get(&site.index).filter(|_| mode == RecoveryMode::Loose).cloned();
            match &void {
                Some(_) => self.warn_of_difference(session, &label),
                None => self.reject_replay(session, &label),
            }
            return void.map_or_else(ended, |answer| Recall::Answered(Ok(answer)));
        }
        if !fits {
            rare.is_incomplete = true;
            return Recall::New(None);
        }
        let (answers, made) = rare.calls.answers.entry(key).or_default();
        answers.push(Answer::Awaited(number));
        *made += 1;
        let record = CallRecord { session, entry: first, worker, site, position: *made - 1 };
        self.charge_entry(session, first, CALL_BYTES);
        Recall::New(Some(record))
    }

    pub(crate) fn log_answer(&mut self, record: CallRecord, answer: CallbackAnswer) {
        let CallRecord { session, entry: id, worker, site, position } = record;
        let bytes = answer.body.len() as u64;
        let fits = self.recovery.held_bytes + bytes <= self.config.recovery.memory;
        let Some(entry) = self.recoveries.get_mut(&session).and_then(|own| own.log.find_mut(id))
        else {
            return;
        };
        let rare = entry.rare();
        if !fits {
            return rare.is_incomplete = true;
        }
        if answer.is_void {
            rare.calls.void.insert(site.index, answer.body.clone());
        }
        let (answers, _) =
            rare.calls.answers.get_mut(&(worker, site.digest)).expect("it is logged");
        answers[position] = Answer::Given(answer.body);
        self.charge_entry(session, id, bytes);
    }

    fn charge_entry(&mut self, session: SessionId, id: OpId, bytes: u64) {
        let log = &mut self.own(session).log;
        log.find_mut(id).expect("it is logged").rare().held_bytes += bytes;
        log.held_bytes += bytes;
        self.recovery.held_bytes += bytes;
    }
}
