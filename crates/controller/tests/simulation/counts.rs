//! The server's rounds of collecting counts, as in `crates/server/src/calibrations.rs`, and the rule
//! that each op is counted once unless a loss of counts is reported.

use std::collections::BTreeMap;
use std::time::Instant;

use byway_controller::{Collection, Event, Incarnation};
use byway_protocol::OpId;

use crate::process::Health;
use crate::scenario::{Defect, HEARTBEAT_INTERVAL};
use crate::world::World;

#[derive(Default)]
pub struct Counts {
    round: Option<Round>,
    not_before: Option<Instant>,
    /// For each record that has been counted, from how many workers.
    counted: BTreeMap<usize, usize>,
}

struct Round {
    collection: Collection,
    /// The processes that have not answered, with the launches that are wanted and spent.
    questions: Vec<(Incarnation, (Vec<i32>, Vec<i32>))>,
    /// The op of each launch in the answers.
    answers: Vec<OpId>,
}

impl World {
    pub fn waits_for_counts(&self) -> bool {
        self.counts.round.is_some() || !self.server.controller.uncollected().workers.is_empty()
    }

    /// Begins a round, has one worker answer, or ends the round.
    pub fn collect(&mut self) -> bool {
        let Some(round) = &mut self.counts.round else { return self.begin_round() };
        let Some((id, (wanted, spent))) = round.questions.last() else { return self.end_round() };
        let Some(process) = self.slots[id.worker.index()].as_mut().filter(|p| p.id == *id) else {
            self.fabric.counters.count("counts: round failed");
            self.counts.round = None;
            return true;
        };
        if process.health != Health::Running {
            return false;
        }
        let counts = &mut process.worker.as_mut().expect("it is up").launcher.counts;
        spent.iter().for_each(|launch| _ = counts.remove(launch));
        let find = |launch| *counts.get(launch).expect("counts that their worker does not have");
        round.answers.extend(wanted.iter().map(find));
        round.questions.pop();
        true
    }

    /// Takes a cluster at rest.
    pub fn check_counts(&mut self) {
        let (losses, cause) = self.server.controller.lost_counts();
        assert!(self.server.controller.uncollected().is_complete, "deadlock: counts are awaited");
        let is_open = |session| self.clients.iter().any(|c| c.session == session && c.is_open);
        let mut missing = 0;
        for (number, record) in self.server.model.records.iter().enumerate() {
            if record.traits.counts && is_open(record.session) {
                match (self.counts.counted.contains_key(&number), &record.outcome) {
                    (false, Some(Ok(()))) => missing += 1,
                    (true, Some(Err(_))) => panic!("the counts of a failure: {record:?}"),
                    _ => {}
                }
            }
        }
        // Without recovery, each lost worker is one report.
        let is_reported = missing <= losses || (losses > 0 && !self.fabric.recovers);
        assert!(is_reported, "counts lost in silence: {missing} ops, and {losses} reports");
        if let Some(cause) = cause.filter(|_| self.fabric.recovers).cloned() {
            self.check_lost_counts(&cause);
        }
    }

    fn begin_round(&mut self) -> bool {
        if self.counts.not_before.is_some_and(|at| self.server.now < at) || !self.waits_for_counts()
        {
            return false;
        }
        self.poll();
        let mut collection = self.server.controller.uncollected();
        let process = |worker| self.processes().find(|p| p.id.worker == worker && p.is_up);
        let ask = |(worker, launches)| (process(worker).expect("counts on no worker").id, launches);
        let mut questions =
            Vec::from_iter(std::mem::take(&mut collection.workers).into_iter().map(ask));
        self.fabric.rng.shuffle(&mut questions);
        self.counts.round = Some(Round { collection, questions, answers: Vec::new() });
        self.counts.not_before =
            Some(self.server.now + self.fabric.rng.u32(..8) * HEARTBEAT_INTERVAL);
        true
    }

    fn end_round(&mut self) -> bool {
        let Round { collection, answers, .. } = self.counts.round.take().expect("it is under way");
        for op in &answers {
            let number = self.server.model.number(*op).expect("a client has asked for it");
            let record = &self.server.model.records[number];
            let parts = self.counts.counted.entry(number).or_default();
            *parts += 1;
            assert!(*parts <= record.workers.len(), "counted twice: {record:?}");
            let own = answers.iter().filter(|other| *other == op).count();
            assert!(own == record.workers.len(), "counted in part: {record:?}");
            self.fabric.counters.count(match record.attempts[0] == *op {
                true => "counts: collected",
                false => "counts: collected from a replay",
            });
        }
        if self.fabric.defect != Some(Defect::UnreportedRound) {
            self.server.handle(Event::Collected(Box::new(collection)));
        }
        true
    }
}
