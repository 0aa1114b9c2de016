//! The errors that a recovering session may be given.
//!
//! An error of a loss must state a reason, and that reason must be true of this run. So a run whose
//! losses can all be recovered from must show none of them to a client.

use byway_controller::{RecoveryMode, Rerun};
use byway_protocol::{Code, Error, SessionId, WorkerId};

use crate::client::Client;
use crate::model::Record;
use crate::scenario::{AMPLE_LOG, AMPLE_MEMORY};
use crate::shares;
use crate::world::World;
use crate::{fabric, folder};

const GIVEN_UP: &str = "\nbyway could not recover from this: ";

/// The situation that an error is counted as, if it has a right to be.
type Excuse = Option<&'static str>;

struct Case<'a> {
    world: &'a World,
    client: &'a Client,
    /// The record that has failed, and all that it was computed from.
    lineage: Vec<&'a Record>,
}

impl World {
    pub fn check_excuse(&mut self, number: usize, error: &Error) {
        let record = &self.server.model.records[number];
        let client = self.clients.iter().find(|client| client.session == record.session).unwrap();
        let case = Case { world: self, client, lineage: self.server.model.lineage(number) };
        // A session that has closed has no snapshot and no recovery, and nobody reads its errors.
        let is_of_closing = error.code == Code::Cancelled
            || error.is_recoverable
            || error.message == shares::dropped().message;
        let excuse = match error.message.rsplit_once(GIVEN_UP) {
            _ if record.is_orphan && is_of_closing => Some("error: cancelled"),
            _ if error.code == Code::DataLoss && !self.may_lose(client) => None,
            _ if error.is_recoverable => client.has_opted_out.then_some("error: recovery disabled"),
            Some((_, reason)) => case.for_giving_up(reason),
            None => case.for_failure(&error.message),
        };
        let Some(excuse) = excuse else {
            panic!("an error without an excuse: {:?} in {record:?}", error.message)
        };
        self.fabric.counters.count(excuse);
    }

    /// Checks the last cause for which counts were given up.
    pub fn check_lost_counts(&mut self, cause: &Error) {
        let lineage = || self.server.model.records.iter().collect();
        let is_excused = self.clients.iter().any(|client| {
            let case = Case { world: self, client, lineage: lineage() };
            let is_unlogged = client.has_opted_out || self.is_unprotected(client.session);
            self.outages.has_had_loss
                && match cause.message.rsplit_once(GIVEN_UP) {
                    Some((_, reason)) if reason.contains("is not in the log") => is_unlogged,
                    Some((_, reason)) => case.for_giving_up(reason).is_some(),
                    None => {
                        is_unlogged || !client.is_open || case.for_failure(&cause.message).is_some()
                    }
                }
        });
        assert!(is_excused, "counts lost without an excuse: {cause}");
        self.fabric.counters.count("counts: loss reported");
    }

    /// Whether a session has been without protection at some time.
    pub fn is_unprotected(&self, session: SessionId) -> bool {
        self.server.unprotected.contains(&session) || self.fabric.folder.rejected.contains(&session)
    }

    /// Drains and suspensions cost a script nothing, unless something else goes wrong during one.
    fn may_lose(&self, client: &Client) -> bool {
        let (outages, session) = (&self.outages, client.session);
        outages.has_had_loss
            || !outages.timed_out.is_empty()
            || client.has_left_recovery
            || self.fabric.folder.rejected.contains(&session)
            || self.fabric.faulted.iter().any(|&op| self.server.model.session(op) == session)
            || (self.is_unprotected(session)
                && (self.config.recovery.memory < AMPLE_MEMORY || outages.has_evicted))
    }

    /// Checks a warning that a session has lost its protection.
    pub fn check_unprotected(&mut self, session: SessionId, reason: &str) {
        assert!(self.may_be_unprotected(reason), "unprotected without an excuse: {reason}");
        self.fabric.counters.count("recovery: session unprotected");
        self.server.unprotected.insert(session);
        self.sightings.excuse(session);
    }

    pub fn may_be_unprotected(&self, reason: &str) -> bool {
        let is_fault = |op| reason == &*fabric::fault(op).message;
        if reason.contains("need the memory") || reason == &*shares::dropped().message {
            self.outages.has_evicted
        } else if reason.contains("does not fit --recovery-memory") {
            self.config.recovery.memory < AMPLE_MEMORY
        } else if reason == &*folder::damaged().message {
            !self.fabric.folder.rejected.is_empty()
        } else if reason.contains("more ops than the log holds") {
            self.config.limits.logged_ops < AMPLE_LOG
        } else {
            self.fabric.faulted.iter().copied().any(is_fault)
        }
    }
}

impl Case<'_> {
    fn for_giving_up(&self, reason: &str) -> Excuse {
        let World { config, outages, .. } = self.world;
        let is_exact = config.recovery.mode == RecoveryMode::Exact;
        let is_colocated = self.any(|record| record.traits.rerun == Some(Rerun::Never));
        let is_tight = config.recovery.memory < AMPLE_MEMORY;
        let is_unprotected = self.world.is_unprotected(self.client.session);
        let is_rejected = self.world.fabric.folder.rejected.contains(&self.client.session);
        let has_differed = self.world.has_differed(self.client.session);
        let is_exhausted = outages.exhausted.contains(&self.client.session);
        let named = |slots: &std::collections::BTreeSet<WorkerId>| {
            slots.iter().any(|slot| reason.starts_with(&format!("worker {slot} ")))
        };
        let excuses = [
            ("--max-restarts is 0", config.recovery.timeout.is_none(), "given up: no restarts"),
            ("is not replaced again", named(&outages.abandoned), "given up: no replacement"),
            ("was not back within", named(&outages.timed_out), "given up: timeout"),
            ("both copies", outages.has_had_double_loss, "given up: both copies lost"),
            ("both copies", outages.has_evicted, "given up: unprotected"),
            // What is left of such an array is in no snapshot until the next one is complete.
            ("is in no snapshot", outages.has_had_double_loss, "given up: both copies lost"),
            ("the snapshot is damaged", is_rejected, "given up: damaged file"),
            ("has no snapshot, since", is_unprotected, "given up: unprotected"),
            ("had no snapshot", is_unprotected, "given up: unprotected"),
            ("is in no snapshot", is_unprotected, "given up: unprotected"),
            ("has been dropped", outages.has_evicted || is_unprotected, "given up: unprotected"),
            ("not fit --recovery-memory", is_tight, "given up: memory"),
            ("more losses came", is_exhausted, "given up: too many losses"),
            ("at each of 5 tries", self.any(|r| r.losses >= 5), "given up: too many losses"),
            ("Ctrl-C ended the wait", self.client.has_interrupted, "given up: Ctrl-C"),
            ("deals with lost workers itself", self.client.has_opted_out, "given up: disabled"),
            ("gave another value", has_differed, "given up: another value"),
            ("may have kept state", is_colocated && is_exact, "given up: colocated state"),
            ("runs only once", is_colocated, "given up: colocated results"),
            (
                "kernel with a side effect",
                is_exact && self.any(|record| record.traits.has_side_effects),
                "given up: side effect",
            ),
        ];
        let found = excuses.iter().find(|(text, is_true, _)| *is_true && reason.contains(text));
        let in_replay = || self.for_failure(reason).map(|_| "given up: failure in the replay");
        found.map(|excuse| excuse.2).or_else(in_replay)
    }

    /// For an error that is no loss.
    fn for_failure(&self, message: &str) -> Excuse {
        let World { config, fabric, server, .. } = self.world;
        let (session, is) = (self.client.session, |error: Error| *error.message == *message);
        let faults = || fabric.faulted.iter().filter(|&&op| server.model.session(op) == session);
        let is_ours = |op| match server.model.number(op) {
            Some(number) => self.any(|record| std::ptr::eq(record, &server.model.records[number])),
            None => true,
        };
        if faults().any(|&op| is(fabric::fault(op)) && is_ours(op)) {
            return Some("error: fault");
        }
        if let Some((name, _)) = message.split_once(" has lost a worker at each of 3 tries") {
            let mut culprits = self.lineage.iter().filter(|record| record.traits.name == name);
            return culprits.find_map(|culprit| self.for_blame(culprit));
        }
        let has_deadline = config.launch_deadline.is_some();
        // A collective that fails by itself may take the next one of its session with it.
        let may_overtake = has_deadline
            || self.client.has_interrupted
            || self.client.has_opted_out
            || self.world.has_differed(session)
            || server.has_waited_for_callback
            || faults().next().is_some();
        let excuses = [
            (is(fabric::interrupted()) && self.client.has_interrupted, "error: interrupted"),
            (
                message.contains("past --launch-deadline")
                    && has_deadline
                    && self.may_miss_deadline(message),
                "error: deadline",
            ),
            (
                (is(fabric::aborted()) || is(fabric::broken_connection())) && may_overtake,
                "error: overtaken",
            ),
            (
                message.contains("did not answer a callback") && server.has_waited_for_callback,
                "error: callback timed out",
            ),
            (
                message == "the download is not logged" && self.client.has_opted_out,
                "error: recovery disabled",
            ),
        ];
        excuses.iter().find(|excuse| excuse.0).map(|excuse| excuse.1)
    }

    /// A single worker that holds an op up is replaced, unless that would cost a script something.
    fn may_miss_deadline(&self, message: &str) -> bool {
        let World { config, outages, clients, .. } = self.world;
        if message.contains("stuck again") {
            return self
                .world
                .server
                .model
                .records
                .iter()
                .any(|r| r.session == self.client.session && r.losses > 0);
        }
        let is_blamed = ["arrived", "no answer"].iter().any(|note| message.contains(note));
        let runs_once =
            |r: &Record| r.traits.has_side_effects || r.traits.rerun == Some(Rerun::Never);
        !(is_blamed && message.contains(" for worker "))
            || (config.recovery.mode == RecoveryMode::Exact && self.any(runs_once))
            || config.recovery.timeout.is_none()
            || !self.client.is_open
            || !(outages.abandoned.is_empty() && outages.timed_out.is_empty())
            || clients.iter().any(|c| c.has_opted_out || self.world.is_unprotected(c.session))
    }

    /// A launch that kills no worker may share one loss with one that does, and no more.
    fn for_blame(&self, culprit: &Record) -> Excuse {
        match culprit.traits.is_lethal {
            true => (culprit.losses >= 3).then_some("error: lethal program aborted"),
            false => (culprit.losses >= 3 && culprit.losses - culprit.kills >= 2)
                .then_some("error: unlucky program aborted"),
        }
    }

    fn any(&self, test: impl Fn(&Record) -> bool) -> bool {
        self.lineage.iter().any(|record| test(record))
    }
}
