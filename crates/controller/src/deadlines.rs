//! Fails a plan that takes too long, and names who held it up in the user's terms.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use byway_protocol::{Code, Error, OpId, SessionId, WorkerId};
use rustc_hash::FxHashMap;

use crate::{Array, Controller, RequestId, Timer};

/// A worker that has not answered a probe in this time counts as the one that is late.
const PROBE_TIMEOUT: Duration = Duration::from_millis(250);

/// The workers of a plan as its user knows them.
#[derive(Debug)]
pub struct WorkerGroups {
    /// The function that the user called.
    pub call: Arc<str>,
    /// The name of each group, and its workers.
    pub groups: Vec<(String, BTreeSet<WorkerId>)>,
}

#[derive(Default)]
pub struct Deadlines(FxHashMap<RequestId, Deadline>);

struct Deadline {
    session: SessionId,
    at: Instant,
    limit: Duration,
    groups: Arc<WorkerGroups>,
    tasks: Vec<OpId>,
    /// The ops that make its inputs, each with the number of its group.
    producers: Vec<(usize, OpId)>,
    /// Sent once the limit has passed with every input ready.
    probe: Option<u64>,
}

impl WorkerGroups {
    /// Names the groups on the worker where an error arose. The result names no worker, so later
    /// plans that inherit it leave it as it is.
    pub(crate) fn explain(&self, error: &Error) -> Error {
        let is_hit = |n: usize| error.worker.is_some_and(|w| self.groups[n].1.contains(&w));
        let (call, names) = (&self.call, self.names(is_hit));
        let error = Error { worker: None, ..error.clone() };
        match error.code {
            _ if names.is_empty() => error,
            Code::DataLoss => error.context(format!("{call} lost {}", names.join(" and "))),
            _ => error.context(format!("{call} failed in {}", names.join(" or "))),
        }
    }

    /// The distinct names of the groups that pass a test.
    fn names(&self, test: impl Fn(usize) -> bool) -> Vec<&str> {
        let mut seen = BTreeSet::new();
        let names = (0..self.groups.len()).filter(|&n| test(n)).map(|n| self.groups[n].0.as_str());
        names.filter(|name| seen.insert(*name)).collect()
    }
}

impl Controller {
    pub(crate) fn set_deadline<'a>(
        &mut self,
        session: SessionId,
        id: RequestId,
        limit: Duration,
        groups: Arc<WorkerGroups>,
        tasks: Vec<OpId>,
        inputs: impl Iterator<Item = (usize, &'a Array)>,
    ) {
        let Some(at) = self.now.checked_add(limit) else { return };
        let mut producers = Vec::new();
        for (group, input) in inputs {
            let mut ops = Vec::new();
            let _ = self.buffers.inspect(&input.shards, self.topology(), &mut ops);
            producers.extend(ops.into_iter().map(|op| (group, op)));
        }
        self.timers.insert((at, Timer::Deadline(id)));
        let deadline = Deadline { session, at, limit, groups, tasks, producers, probe: None };
        self.deadlines.0.insert(id, deadline);
    }

    pub(crate) fn clear_deadline(&mut self, id: RequestId) {
        if let Some(Deadline { at, probe, .. }) = self.deadlines.0.remove(&id) {
            self.timers.remove(&(at, Timer::Deadline(id)));
            probe.into_iter().for_each(|probe| drop(self.probes.end(probe)));
        }
    }

    pub(crate) fn deadline_passed(&mut self, id: RequestId) {
        let mut deadline = self.deadlines.0.remove(&id).expect("it has a timer");
        let silent = deadline.probe.map(|probe| self.probes.end(probe));
        let session = deadline.session;
        // A recovery is nobody's lateness, and what it runs again gets its whole time.
        let recovery = self.recoveries.get(&session);
        let restart = recovery.and_then(|recovery| recovery.paused_until(self.now));
        if let Some(at) = restart.map(|end| end + deadline.limit).filter(|&at| at > self.now) {
            (deadline.probe, deadline.at) = (None, at);
            self.timers.insert((at, Timer::Deadline(id)));
            return drop(self.deadlines.0.insert(id, deadline));
        }
        let is_pending = |&op: &OpId| {
            let op = self.ops.live.get(&self.latest_attempt(session, op));
            op.is_some_and(|op| op.error.is_none())
        };
        if !deadline.tasks.iter().any(is_pending) {
            return;
        }
        let (groups, producers) = (deadline.groups.clone(), &deadline.producers);
        let mut late = groups.names(|n| producers.iter().any(|(g, op)| *g == n && is_pending(op)));
        match silent {
            _ if !late.is_empty() => {}
            Some(silent) => late = groups.names(|n| !groups.groups[n].1.is_disjoint(&silent)),
            None => {
                let workers = groups.groups.iter().flat_map(|group| &group.1).copied().collect();
                (deadline.probe, deadline.at) =
                    (Some(self.probe(workers)), self.now + PROBE_TIMEOUT);
                self.timers.insert((deadline.at, Timer::Deadline(id)));
                return drop(self.deadlines.0.insert(id, deadline));
            }
        }
        let why = match late.is_empty() {
            true => "with every group ready and its bytes under way".into(),
            false => format!("waiting for {}", late.join(" and ")),
        };
        let (call, seconds) = (&groups.call, deadline.limit.as_secs_f64());
        let error = Error::new(Code::Aborted, format!("{call} timed out after {seconds} s, {why}"));
        for task in deadline.tasks {
            self.fail(self.latest_attempt(session, task), error.clone());
        }
    }
}
