//! Sends a command to many workers, through the leaders of their [teams](byway_link::Team).
//!
//! A team is a run of slots, and the first one leads it. It forms whenever all of them are up.

use bytes::Bytes;
use byway_link::{Command, INLINE_BYTES, Lead, Members, Shared, WorkerId, encode, encode_frame};

use crate::hub::secret;
use crate::roster::Roster;

/// The most workers in a team.
pub const LARGEST_TEAM: u32 = Members::BITS;

/// In a smaller cluster the second hop costs more than it saves.
const LEAST_WORKERS: u32 = 64;

pub struct Teams {
    size: usize,
    teams: Vec<Team>,
    frame: Vec<u8>,
}

#[derive(Clone)]
struct Team {
    term: u64,
    /// Of its last shared command. It starts at random, so that no other cluster's can pass for one.
    number: u64,
    /// Those that the leader has a link to.
    reached: Members,
    /// Those whose last command was that one. Only for them can the next not overtake another.
    in_step: Members,
}

impl Teams {
    /// The default size gives the controller about as many links to write to as each leader.
    pub fn new(workers: u32, size: Option<u32>) -> Self {
        let default = if workers < LEAST_WORKERS { 1 } else { workers.isqrt().next_power_of_two() };
        let size = size.unwrap_or(default).clamp(1, LARGEST_TEAM) as usize;
        let team = Team { term: 0, number: secret() >> 1, reached: 0, in_step: 0 };
        Self { size, teams: vec![team; (workers as usize).div_ceil(size)], frame: Vec::new() }
    }

    /// The worker that passes commands on to this one.
    pub fn leader(&self, worker: WorkerId) -> Option<WorkerId> {
        let is_reached = self.teams[worker.index() / self.size].reached & self.bit(worker) != 0;
        is_reached.then(|| self.members(worker, 1).next()).flatten()
    }

    /// These members of a worker's team.
    pub fn members(
        &self,
        of: WorkerId,
        members: Members,
    ) -> impl Iterator<Item = WorkerId> + use<> {
        let first = of.0 - of.0 % self.size as u32;
        (0..self.size as u32)
            .filter(move |n| members >> n & 1 == 1)
            .map(move |n| WorkerId(first + n))
    }

    /// Starts a new term for the team of a worker that has come or gone.
    pub fn reform(&mut self, roster: &Roster, worker: WorkerId) {
        let index = worker.index() / self.size;
        let team = &mut self.teams[index];
        (team.term, team.in_step) = (team.term + 1, 0);
        let term = team.term;
        self.reaches(roster, worker, term, 0);
        let mut all = self.members(worker, Members::MAX).filter(|w| w.index() < roster.seats.len());
        let leader = all.next().and_then(|leader| roster.outbox(leader));
        let members: Option<Vec<_>> =
            all.map(|w| roster.outbox(w).and(roster.address(w))).collect();
        if let Some(leader) = leader.filter(|_| self.size > 1) {
            leader.send(&Command::Lead(Lead { term, members: members.unwrap_or_default() }));
        }
    }

    /// Takes a leader's report. Those that it no longer reaches may have missed something.
    pub fn reaches(&mut self, roster: &Roster, leader: WorkerId, term: u64, members: Members) {
        let team = &mut self.teams[leader.index() / self.size];
        if team.term == term {
            let cut_off = std::mem::replace(&mut team.reached, members) & !members;
            let outboxes = self.members(leader, cut_off).filter_map(|worker| roster.outbox(worker));
            outboxes.for_each(|outbox| outbox.flush());
        }
    }

    /// Sends a command to those of these workers that are up, after all their earlier ones.
    pub fn send(
        &mut self,
        roster: &Roster,
        workers: &[WorkerId],
        command: &Command,
        payload: &[u8],
    ) {
        self.frame.clear();
        encode_frame(command, payload.len(), &mut self.frame);
        self.frame.extend_from_slice(payload);
        // A program is not copied for each worker.
        let is_large = self.frame.len() > 2 * INLINE_BYTES;
        let large = is_large.then(|| Bytes::from(std::mem::take(&mut self.frame)));
        let (size, mut body) = (self.size, None);
        for workers in workers.chunk_by(|a, b| a.index() / size == b.index() / size) {
            let members = workers.iter().fold(0, |all, &worker| all | self.bit(worker));
            let outboxes = workers.iter().filter_map(|&w| Some((w, roster.outbox(w)?)));
            let team = &mut self.teams[workers[0].index() / size];
            // A leader that hangs must not hold up work that it has no part in.
            if members & 1 == 1 && members & team.reached != 0 && !is_large && is_routine(command) {
                let relay_to =
                    members & team.reached & std::mem::replace(&mut team.in_step, members);
                team.number += 1;
                let launch =
                    if let Command::Launch(launch) = command { Some(launch.op) } else { None };
                let body = body.get_or_insert_with(|| encode(command)).clone();
                let shared =
                    Command::Shared(Shared { number: team.number, relay_to, launch, body });
                let mut frame = Vec::new();
                encode_frame(&shared, 0, &mut frame);
                outboxes.for_each(|(worker, outbox)| match relay_to & self.bit(worker) {
                    0 => outbox.send_encoded(&frame),
                    _ => outbox.send_encoded_later(&frame),
                });
                continue;
            }
            // A query waits in no queue, so it may be overtaken.
            if !matches!(command, Command::Query(..)) {
                team.in_step &= !members;
            }
            outboxes.for_each(|(_, outbox)| match &large {
                Some(frame) => outbox.send_shared(frame.clone()),
                None => outbox.send_encoded(&self.frame),
            });
        }
    }

    fn bit(&self, worker: WorkerId) -> Members {
        1 << (worker.index() % self.size)
    }
}

/// What every step sends. Whatever deals with a failure must not depend on a leader.
fn is_routine(command: &Command) -> bool {
    matches!(command, Command::Launch(_) | Command::Free(_) | Command::Trim(..))
}
