//! Sends the code of a large program once to each team, whose leader passes it on.
//!
//! The program is announced without its code, in its place among the commands, so nothing else
//! waits for the code or changes its order. A member that still lacks the code gets it from the
//! controller as soon as its leader is lost, no longer reaches it, or misses a few heartbeats.

use std::collections::BTreeMap;
use std::sync::Arc;

use byway_protocol::{Command, Members, Program, ProgramId, WorkerId};

use crate::{Action, Controller, WorkerSet, team_members};

/// A program with less code than this is sent to each worker.
pub const LEAST_RELAYED_BYTES: usize = 16 << 10;

/// A leader that has missed so many heartbeats is no longer waited for.
const SILENT_BEATS: u32 = 3;

/// One copy of a program's code that leaves the controller.
#[derive(Debug, Clone, Copy)]
pub struct CodeDelivery {
    /// The worker that gets it.
    pub to: WorkerId,
    /// Those that this worker passes it on to, if it leads their team.
    pub relay_to: Members,
    /// The number of the shared command that announces the program to those.
    pub after: u64,
}

/// The programs whose code some members have yet to get from their leaders.
#[derive(Default)]
pub struct Relays(BTreeMap<ProgramId, Relay>);

struct Relay {
    program: Arc<Program>,
    /// By leader.
    lacking: BTreeMap<WorkerId, Members>,
}

impl CodeDelivery {
    fn direct(to: WorkerId) -> Self {
        Self { to, relay_to: 0, after: 0 }
    }
}

impl Relays {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// No worker needs this program any more.
    pub fn forget(&mut self, id: ProgramId) {
        self.0.remove(&id);
    }
}

impl Controller {
    /// The way in which a program reaches these workers. Any code follows as the next action.
    pub(crate) fn route_program(
        &mut self,
        workers: WorkerSet,
        id: ProgramId,
        program: Arc<Program>,
    ) -> Action {
        let announcement = Command::Announce(id, Arc::new(program.without_code()));
        let (command, teams, direct) = match self.route(workers, announcement) {
            Action::Relay { command, teams, direct } => (command, teams, direct),
            Action::Send(workers, _) => return Action::Send(workers, Command::Load(id, program)),
            other => unreachable!("{other:?} sends no command"),
        };
        let mut deliveries = Vec::from_iter(direct.iter().copied().map(CodeDelivery::direct));
        for team in &teams {
            let relay_to = team.members & self.teams.reached(team.leader);
            deliveries.push(CodeDelivery { to: team.leader, relay_to, after: team.number });
            let others = team_members(team.leader, team.members & !relay_to & !1);
            deliveries.extend(others.map(CodeDelivery::direct));
            if relay_to != 0 {
                let new = || Relay { program: program.clone(), lacking: BTreeMap::new() };
                let relay = self.relays.0.entry(id).or_insert_with(new);
                *relay.lacking.entry(team.leader).or_default() |= relay_to;
            }
        }
        self.actions.push_front(Action::SendCode(id, program, deliveries));
        Action::Relay { command, teams, direct }
    }

    /// Takes a worker's report that it has all of a program's code.
    pub(crate) fn has_code(&mut self, worker: WorkerId, id: ProgramId) {
        let (leader, bit) = self.teams.position(worker);
        let Some(relay) = self.relays.0.get_mut(&id) else { return };
        relay.remove(leader, bit);
        if relay.lacking.is_empty() {
            self.relays.forget(id);
        }
    }

    /// Sends these members of a team whatever code they were to get from its leader.
    pub(crate) fn bypass_leader(&mut self, leader: WorkerId, members: Members) {
        self.relays.0.retain(|&id, relay| {
            let lacking = team_members(leader, relay.remove(leader, members));
            let up = lacking.filter(|&worker| self.membership.is_up(worker));
            let deliveries = Vec::from_iter(up.map(CodeDelivery::direct));
            if !deliveries.is_empty() {
                self.actions.push_back(Action::SendCode(id, relay.program.clone(), deliveries));
            }
            !relay.lacking.is_empty()
        });
    }

    pub(crate) fn bypass_silent_leaders(&mut self) {
        let leaders = self.relays.0.values().flat_map(|relay| relay.lacking.keys().copied());
        let is_silent =
            |leader: &WorkerId| self.slots()[leader.index()].silent_beats > SILENT_BEATS;
        for leader in Vec::from_iter(leaders.filter(is_silent)) {
            self.bypass_leader(leader, Members::MAX);
        }
    }
}

impl Relay {
    /// Stops waiting for these members of a team, and gives those of them that lacked the code.
    fn remove(&mut self, leader: WorkerId, members: Members) -> Members {
        let lacking = self.lacking.remove(&leader).unwrap_or_default();
        self.lacking.extend((lacking & !members != 0).then_some((leader, lacking & !members)));
        lacking & members
    }
}
