//! What a client may be shown of a program that is not deterministic.
//!
//! With `--recovery exact`, all that it sees must come from one run of that program. A replay is
//! compared only with what is still in the log and can be made again, so each way in which that
//! evidence may be missing is named here.

use std::collections::{BTreeMap, BTreeSet};

use byway_controller::{RecoveryMode, Rerun};
use byway_protocol::SessionId;

use crate::fabric::NOISE;
use crate::world::World;

#[derive(Default)]
pub struct Sightings {
    /// For each session, the noise in the values that it has seen.
    seen: BTreeMap<SessionId, u64>,
    /// The sessions for which a replay may have lacked evidence.
    unchecked: BTreeSet<SessionId>,
}

impl Sightings {
    pub fn see(&mut self, session: SessionId, value: u64) {
        *self.seen.entry(session).or_default() |= value & NOISE;
    }

    /// Notes that a session has lost a part of its log, or that a request has passed its checks.
    pub fn excuse(&mut self, session: SessionId) {
        self.unchecked.insert(session);
    }
}

impl World {
    /// Whether two runs of a session's program have given different values.
    pub fn has_differed(&self, session: SessionId) -> bool {
        let own = self.server.model.records.iter().filter(|record| record.session == session);
        let runs = own.flat_map(|record| &record.attempts);
        runs.filter_map(|op| self.fabric.noise.get(op)).fold(0, |all, bit| all | bit) == NOISE
    }

    pub fn check_sightings(&mut self) {
        let Sightings { seen, unchecked } = &self.sightings;
        for (&session, _) in seen.iter().filter(|(_, seen)| **seen == NOISE) {
            let mut own = self.server.model.records.iter().filter(|r| r.session == session);
            let has_gap = own.any(|record| {
                let runs_once = record.traits.rerun == Some(Rerun::Never);
                let has_failed = record.attempts.iter().any(|op| self.fabric.faulted.contains(op));
                runs_once || record.traits.has_side_effects || has_failed || record.losses >= 3
            });
            let client = self.clients.iter().find(|client| client.session == session).unwrap();
            let is_excused = self.config.recovery.mode == RecoveryMode::Loose
                || unchecked.contains(&session)
                || has_gap
                || client.has_interrupted
                || client.has_opted_out
                || self.config.launch_deadline.is_some()
                || self.server.has_waited_for_callback;
            assert!(is_excused, "a contradiction: client {session} has seen two runs' values");
            self.fabric.counters.count("recovery: values of two runs seen with an excuse");
        }
    }
}
