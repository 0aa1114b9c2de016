//! Sends a command to many workers through the leaders of their teams.
//!
//! A team is a run of slots, and the first one leads it. It forms whenever all of them are up. A
//! leader only brings early what each worker's own connection brings anyway.

use std::sync::Arc;

use byway_protocol::{Command, Lead, Members, OpId, Shards, SnapshotWork, Work, WorkerId};

use crate::code::LEAST_RELAYED_BYTES;
use crate::ops::Kind;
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
    /// Those that the leader has reported for since the last heartbeat.
    reported: Members,
}

impl TeamDelivery {
    /// Each worker that the command is for, and whether the leader passes it on to that one.
    pub fn workers(&self) -> impl Iterator<Item = (WorkerId, bool)> {
        team_members(self.leader, self.members)
            .map(|worker| (worker, self.relay_to >> (worker.0 - self.leader.0) & 1 == 1))
    }
}

/// These members of the team that has this leader, in order.
pub fn team_members(leader: WorkerId, mut members: Members) -> impl Iterator<Item = WorkerId> {
    std::iter::from_fn(move || {
        let position = (members != 0).then(|| members.trailing_zeros())?;
        members &= members - 1;
        Some(WorkerId(leader.0 + position))
    })
}

impl Teams {
    /// The default size gives the controller about as many links to write to as each leader.
    pub fn new(Config { workers, team_size, nonce, .. }: &Config) -> Self {
        let default =
            if *workers < LEAST_WORKERS { 1 } else { workers.isqrt().next_power_of_two() };
        let size = team_size.unwrap_or(default).clamp(1, LARGEST_TEAM) as usize;
        let team = Team { term: 0, number: nonce >> 1, reached: 0, in_step: 0, reported: 0 };
        Self { size, teams: vec![team; (*workers as usize).div_ceil(size)] }
    }

    /// These members of a worker's team.
    pub fn members(
        &self,
        of: WorkerId,
        members: Members,
    ) -> impl Iterator<Item = WorkerId> + use<> {
        let all = Members::MAX >> (LARGEST_TEAM - self.size as u32);
        team_members(self.position(of).0, members & all)
    }

    /// The first slot of a worker's team, and the worker's bit in it.
    pub fn position(&self, worker: WorkerId) -> (WorkerId, Members) {
        let position = worker.0 % self.size as u32;
        (WorkerId(worker.0 - position), 1 << position)
    }

    /// Those of a worker's team that its leader has a link to.
    pub fn reached(&self, of: WorkerId) -> Members {
        self.teams[of.index() / self.size].reached
    }

    pub fn note_reported(&mut self, leader: WorkerId, members: Members) {
        self.of(leader).reported |= members;
    }

    /// Whether a worker's leader has reported for it since this was last asked.
    pub fn take_reported(&mut self, worker: WorkerId) -> bool {
        let (bit, team) = (self.position(worker).1, self.of(worker));
        let is_reported = team.reported & bit != 0;
        team.reported &= !bit;
        is_reported
    }

    fn of(&mut self, worker: WorkerId) -> &mut Team {
        &mut self.teams[worker.index() / self.size]
    }
}

impl Controller {
    /// The worker that passes commands on to this one.
    pub fn leader(&self, worker: WorkerId) -> Option<WorkerId> {
        let (leader, bit) = self.teams.position(worker);
        (self.teams.reached(worker) & bit != 0).then_some(leader)
    }

    /// An op before which all launches have ended.
    pub fn oldest_launch(&self) -> OpId {
        let launches =
            self.ops.live.iter().filter(|(_, op)| matches!(op.kind, Kind::Launch { .. }));
        launches.map(|(&id, _)| id).min().unwrap_or(self.newest_op())
    }

    /// Starts a new term for the team of a worker that has come or gone.
    pub(crate) fn reform_team(&mut self, worker: WorkerId) {
        if self.teams.size == 1 {
            return;
        }
        self.teams.take_reported(worker);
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
            if cut_off != 0 {
                self.actions
                    .push_back(Action::Flush(self.teams.members(leader, cut_off).collect()));
                self.bypass_leader(self.teams.position(leader).0, cut_off);
            }
        }
    }

    /// The way in which a command reaches those of its workers that are up, after all earlier ones.
    pub(crate) fn fan_out(&mut self, workers: WorkerSet, command: Command) -> Action {
        match command {
            Command::Load(id, program) if program.code_bytes() >= LEAST_RELAYED_BYTES => {
                self.route_program(workers, id, program)
            }
            Command::Unload(id) => {
                self.relays.forget(id);
                self.route(workers, command)
            }
            _ => self.route(workers, command),
        }
    }

    pub(crate) fn route(&mut self, mut workers: WorkerSet, command: Command) -> Action {
        if self.membership.up < self.slots().len() {
            workers = workers.iter().copied().filter(|&w| self.membership.is_up(w)).collect();
        }
        let size = self.teams.size;
        if size == 1 {
            return Action::Send(workers, command);
        }
        let (mut teams, mut direct, is_routine) = (Vec::new(), Vec::new(), is_routine(&command));
        let mut rest = &workers[..];
        while let Some(first) = rest.first().map(|worker| worker.index() / size * size) {
            let own;
            (own, rest) = rest.split_at(rest.partition_point(|w| w.index() < first + size));
            let members = own.iter().fold(0, |all, worker| all | 1 << (worker.index() - first));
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

/// What a healthy run sends again and again. Whatever deals with a failure must not depend on a leader.
fn is_routine(command: &Command) -> bool {
    let picks = |arg: &Shards| if let Shards::Picked(picks) = arg { picks.len() } else { 1 };
    match command {
        Command::Launch(launch) => launch.args.iter().map(picks).sum::<usize>() <= MOST_IDS,
        Command::Task(task) => {
            matches!(task.work, Work::Snapshot(SnapshotWork::Keep(_)))
                && task.inputs.iter().map(picks).sum::<usize>() <= MOST_IDS
        }
        Command::Forget(ids) => ids.len() <= MOST_IDS,
        Command::Announce(..) | Command::LaunchTimes => true,
        Command::Free(ids) => ids.len() <= MOST_IDS,
        Command::Trim(_, devices) => devices.len() <= MOST_IDS,
        _ => false,
    }
}
