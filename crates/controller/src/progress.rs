//! Which launches the workers are busy with.

use std::collections::BTreeMap;
use std::sync::Arc;

use byway_link::{OpId, SessionId, WorkerId};

use crate::Controller;
use crate::ops::{Kind, Op, Stage};

/// A launch that some workers must finish before any other that they have been sent.
#[derive(Debug, Clone)]
pub struct FrontLaunch {
    /// Its op.
    pub op: OpId,
    /// Its program's name.
    pub label: Arc<str>,
    /// Whose it is.
    pub session: SessionId,
    /// Those workers.
    pub workers: Vec<WorkerId>,
    /// Whether another session has a launch for one of them.
    pub holds_up_others: bool,
}

/// How long a program may have taken lately for its end to count as imminent.
const BRIEF_MICROS: u64 = 500;

impl Controller {
    /// Whether all that a session waits for is one brief program, which cannot call back into it.
    pub fn is_nearly_idle(&self, session: SessionId) -> bool {
        let is_brief = |op: &Op| match op.kind {
            Kind::Launch { program, collective: false, .. } if op.error.is_none() => {
                let loaded = &self.programs[&program];
                loaded.program.callbacks.is_none()
                    && loaded.micros.is_some_and(|m| m < BRIEF_MICROS)
            }
            _ => false,
        };
        // Another session's work may stand in the way.
        self.ops.live.len() <= 1
            && self.ops.live.values().all(|op| op.session == session && is_brief(op))
    }

    /// The first unanswered launch of each worker.
    pub fn front_launches(&self) -> Vec<FrontLaunch> {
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
