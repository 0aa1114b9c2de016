//! Notices launches that do not end, says what they wait for, and keeps them from holding up others.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use byway_protocol::{Code, Error, OpId, SessionId, WorkerId};
use rustc_hash::FxHashMap;

use crate::ops::{Kind, Stage};
use crate::{Action, Controller, Timer};

/// The most workers that a message names.
const NAMED_WORKERS: usize = 8;

/// The launches that are first in line on some worker.
#[derive(Default)]
pub struct Stalls(FxHashMap<OpId, Watch>);

struct Watch {
    since: Instant,
    is_reported: bool,
}

/// A launch that some workers must finish before any other that they have been sent.
#[derive(Debug, Clone)]
struct FrontLaunch {
    /// Its op.
    op: OpId,
    /// Its program's name.
    label: Arc<str>,
    /// Whose it is.
    session: SessionId,
    /// Those workers.
    workers: Vec<WorkerId>,
    /// Whether another session has a launch for one of them.
    holds_up_others: bool,
}

impl Controller {
    pub(crate) fn review_stalls(&mut self) {
        self.timers.insert((self.now + self.config.stall_interval(), Timer::Stalls));
        self.membership.slots.iter_mut().for_each(|slot| slot.stall = None);
        let mut earlier = std::mem::take(&mut self.stalls.0);
        for launch in self.front_launches() {
            let new = || Watch { since: self.now, is_reported: false };
            let mut watch = earlier.remove(&launch.op).unwrap_or_else(new);
            let waited = self.now - watch.since;
            let queue = self.sessions.get(&launch.session).and_then(|own| own.callback_queue);
            if let Some(queue) = queue.filter(|_| launch.holds_up_others) {
                self.expire_calls(queue, &launch.workers, self.config.client_timeout);
            }
            let is_calling = queue.is_some_and(|id| self.callbacks.is_called(id, &launch.workers));
            let stall = || describe(&launch, waited, is_calling);
            if waited >= self.config.stall_warning {
                if !std::mem::replace(&mut watch.is_reported, true) {
                    self.actions.push_back(Action::Warn(stall()));
                }
                for worker in &launch.workers {
                    self.membership.slots[worker.index()].stall = Some(stall());
                }
            }
            if self.config.launch_deadline.is_some_and(|deadline| waited >= deadline) {
                let message = format!("{}, which is past --launch-deadline", stall());
                self.fail(launch.op, Error::new(Code::Aborted, message));
            }
            self.stalls.0.insert(launch.op, watch);
        }
    }

    /// The first unanswered launch of each worker.
    fn front_launches(&self) -> Vec<FrontLaunch> {
        let launches =
            || self.ops.live.iter().filter(|(_, op)| matches!(op.kind, Kind::Launch { .. }));
        let mut fronts: Vec<Option<(u64, OpId)>> = vec![None; self.workers.len()];
        for (&id, op) in launches() {
            let Stage::Sent { position, .. } = op.stage else { continue };
            for worker in op.silent_workers() {
                let front = &mut fronts[worker.index()];
                *front = Some(front.map_or((position, id), |other| other.min((position, id))));
            }
        }
        let mut found = BTreeMap::new();
        for (worker, front) in self.topology().workers().zip(&fronts) {
            let Some((_, id)) = *front else { continue };
            let (op, workers) = (&self.ops.live[&id], Vec::new());
            let (label, session) = (op.label.clone(), op.session);
            let new = FrontLaunch { op: id, label, session, workers, holds_up_others: false };
            found.entry(id).or_insert(new).workers.push(worker);
        }
        for (_, op) in launches().filter(|(_, op)| op.error.is_none()) {
            for (_, id) in op.workers.iter().filter_map(|worker| fronts[worker.index()]) {
                let front = found.get_mut(&id).expect("every front was entered");
                front.holds_up_others |= front.session != op.session;
            }
        }
        found.into_values().collect()
    }
}

fn describe(launch: &FrontLaunch, waited: Duration, is_calling: bool) -> String {
    let FrontLaunch { label, session, workers, .. } = launch;
    let names: Vec<String> = workers.iter().take(NAMED_WORKERS).map(ToString::to_string).collect();
    let cause = match workers.len() {
        _ if is_calling => "a callback in that client".into(),
        1 => format!("worker {}", names[0]),
        2..=NAMED_WORKERS => format!("workers {}", names.join(", ")),
        count => format!("workers {} and {} more", names.join(", "), count - NAMED_WORKERS),
    };
    format!("{label} of client {session} has waited {:.0} s for {cause}", waited.as_secs_f32())
}
