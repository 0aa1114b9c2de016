//! Sends a command to many workers through the leaders of their teams.
//!
//! A team is a run of slots, and the first one leads it. It forms whenever all of them are up. A
//! leader only brings early what each worker's own connection brings anyway.

use std::sync::Arc;

use byway_protocol::{Command, Lead, Members, Shards, WorkerId};

use crate::{Action, Config, Controller, WorkerSet};

/// The most workers in a team.
pub const LARGEST_TEAM: u32 = Members::BITS;

/// In a smaller cluster the second hop costs more than it saves.
const LEAST_WORKERS: u32 = 64;

/// A relayed command is copied for each worker, so one that names more ids than this is not relayed.
const MOST_IDS: usize = 16 << 10;

/// One team's share of a relayed command.
#[derive(Debug)]
pub struct TeamDelivery {
    /// The first slot of the team.
    pub leader: WorkerId,
    /// Those that the command is for.
    pub members: Members,
    /// Those of them that the leader passes it on to. Their own copy may be left for later.
    pub relay_to: Members,
    /// One more than that of the team's previous shared command.
    pub number: u64,
}

pub struct Teams {
    size: usize,
    teams: Vec<Team>,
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

impl TeamDelivery {
    /// Each worker that the command is for, and whether the leader passes it on to that one.
    pub fn workers(&self) -> impl Iterator<Item = (WorkerId, bool)> {
        let own =
            (0..LARGEST_TEAM - self.members.leading_zeros()).filter(|n| self.members >> n & 1 == 1);
        own.map(|n| (WorkerId(self.leader.0 + n), self.relay_to >> n & 1 == 1))
    }
}

impl Teams {
    /// The default size gives the controller about as many links to write to as each leader.
    pub fn new(Config { workers, team_size, nonce, .. }: &Config) -> Self {
        let default =
            if *workers < LEAST_WORKERS { 1 } else { workers.isqrt().next_power_of_two() };
        let size = team_size.unwrap_or(default).clamp(1, LARGEST_TEAM) as usize;
        let team = Team { term: 0, number: nonce >> 1, reached: 0, in_step: 0 };
        Self { size, teams: vec![team; (*workers as usize).div_ceil(size)] }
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

    fn of(&mut self, worker: WorkerId) -> &mut Team {
        &mut self.teams[worker.index() / self.size]
    }

    fn bit(&self, worker: WorkerId) -> Members {
        1 << (worker.index() % self.size)
    }
}

impl Controller {
    /// The worker that passes commands on to this one.
    pub fn leader(&self, worker: WorkerId) -> Option<WorkerId> {
        let teams = &self.teams;
        let is_reached = teams.teams[worker.index() / teams.size].reached & teams.bit(worker) != 0;
        teams.members(worker, 1).next().filter(|_| is_reached)
    }

    /// Starts a new term for the team of a worker that has come or gone.
    pub(crate) fn reform_team(&mut self, worker: WorkerId) {
        if self.teams.size == 1 {
            return;
        }
        let team = self.teams.of(worker);
        (team.term, team.in_step) = (team.term + 1, 0);
        let term = team.term;
        self.leader_reaches(worker, term, 0);
        let mut all =
            self.teams.members(worker, Members::MAX).filter(|w| w.0 < self.config.workers);
        let leader = all.next().expect("a team has a first slot");
        let address =
            |w: WorkerId| self.slots()[w.index()].address().filter(|_| self.membership.is_up(w));
        let members = all.map(address).collect::<Option<_>>().unwrap_or_default();
        self.send(Arc::new([leader]), Command::Lead(Lead { term, members }));
    }

    /// Takes a leader's report. Those that it no longer reaches may have missed something.
    pub(crate) fn leader_reaches(&mut self, leader: WorkerId, term: u64, members: Members) {
        let team = self.teams.of(leader);
        if team.term == term {
            let cut_off = std::mem::replace(&mut team.reached, members) & !members;
            let cut_off = Vec::from_iter(self.teams.members(leader, cut_off));
            self.actions.extend((!cut_off.is_empty()).then_some(Action::Flush(cut_off)));
        }
    }

    /// The way in which a command reaches those of its workers that are up, after all earlier ones.
    pub(crate) fn fan_out(&mut self, mut workers: WorkerSet, command: Command) -> Action {
        if self.membership.up < self.slots().len() {
            workers = workers.iter().copied().filter(|&w| self.membership.is_up(w)).collect();
        }
        let size = self.teams.size;
        if size == 1 {
            return Action::Send(workers, command);
        }
        let (mut teams, mut direct, is_routine) = (Vec::new(), Vec::new(), is_routine(&command));
        for own in workers.chunk_by(|a, b| a.index() / size == b.index() / size) {
            let members = own.iter().fold(0, |all, &worker| all | self.teams.bit(worker));
            let team = self.teams.of(own[0]);
            // A leader that hangs must not hold up work that it has no part in.
            if members & 1 == 1 && members & team.reached != 0 && is_routine {
                let in_step = std::mem::replace(&mut team.in_step, members);
                team.number += 1;
                let relay_to = members & team.reached & in_step;
                teams.push(TeamDelivery { leader: own[0], members, relay_to, number: team.number });
                continue;
            }
            // A request waits in no queue, so it may be overtaken.
            if !matches!(command, Command::Request(..)) {
                team.in_step &= !members;
            }
            direct.extend(own);
        }
        match teams.is_empty() {
            true => Action::Send(workers, command),
            false => Action::Relay { command, teams, direct },
        }
    }
}

/// What every step sends. Whatever deals with a failure must not depend on a leader.
fn is_routine(command: &Command) -> bool {
    let picks = |arg: &Shards| if let Shards::Picked(picks) = arg { picks.len() } else { 1 };
    match command {
        Command::Launch(launch) => launch.args.iter().map(picks).sum::<usize>() <= MOST_IDS,
        Command::Free(ids) => ids.len() <= MOST_IDS,
        Command::Trim(_, devices) => devices.len() <= MOST_IDS,
        _ => false,
    }
}
