//! The shared commands that are left for later, once for each team.
//!
//! A member's part is moved to its outbox before anything else is sent to it. So a command that
//! goes through a leader costs nothing for each member until then. What its leader has reported it
//! to have carried out is never sent.

use std::collections::VecDeque;

use byway_controller::{LARGEST_TEAM, TeamDelivery, team_members};
use byway_protocol::{Members, OpId, WorkerId};

/// A backlog of this many bytes goes to the members' outboxes.
const MOST_BYTES: usize = 32 << 10;

pub struct Backlogs {
    /// By the slot of the leader.
    teams: Vec<Option<Box<Backlog>>>,
    /// By slot, the leader that has last passed anything on to it.
    leaders: Vec<Option<WorkerId>>,
}

struct Backlog {
    /// Those that all its frames are for.
    members: Members,
    frames: Vec<u8>,
    /// The launches among them that the leader has not reported, each with the end of its frame.
    launches: VecDeque<(OpId, usize)>,
    /// For each member, the bytes that it has taken.
    taken: [usize; LARGEST_TEAM as usize],
}

impl Backlogs {
    pub fn new(workers: u32) -> Self {
        Self { teams: (0..workers).map(|_| None).collect(), leaders: vec![None; workers as usize] }
    }

    /// Keeps a frame for those that the leader passes it on to. To make room, it may `give` members
    /// their earlier frames.
    pub fn push(
        &mut self,
        &TeamDelivery { leader, relay_to, .. }: &TeamDelivery,
        launch: Option<OpId>,
        frame: &[u8],
        mut give: impl FnMut(WorkerId, &[u8]),
    ) {
        let slot = &mut self.teams[leader.index()];
        let is_closed =
            |old: &mut Box<Backlog>| old.members != relay_to || old.frames.len() >= MOST_BYTES;
        if let Some(old) = slot.take_if(is_closed) {
            for worker in team_members(leader, old.members) {
                give(worker, &old.frames[old.taken[worker.index() - leader.index()]..]);
            }
        }
        let backlog = slot.get_or_insert_with(|| {
            team_members(leader, relay_to).for_each(|to| self.leaders[to.index()] = Some(leader));
            let (launches, taken) = (VecDeque::new(), [0; LARGEST_TEAM as usize]);
            Box::new(Backlog { members: relay_to, frames: Vec::new(), launches, taken })
        });
        backlog.frames.extend_from_slice(frame);
        backlog.launches.extend(launch.map(|op| (op, backlog.frames.len())));
    }

    /// These members are done with a launch, and so have had all frames up to it.
    pub fn confirm(&mut self, leader: WorkerId, op: OpId, members: Members) {
        if let Some(backlog) = &mut self.teams[leader.index()]
            && let Some(index) = backlog.launches.iter().position(|launch| launch.0 == op)
            && let Some((_, end)) = backlog.launches.remove(index)
        {
            for n in team_members(WorkerId(0), members).map(WorkerId::index) {
                backlog.taken[n] = end.max(backlog.taken[n]);
            }
        }
    }

    /// The frames that a worker has not been given yet.
    pub fn take(&mut self, worker: WorkerId) -> &[u8] {
        let Some(leader) = self.leaders[worker.index()] else { return &[] };
        let n = worker.index() - leader.index();
        match &mut self.teams[leader.index()] {
            Some(backlog) if backlog.members >> n & 1 == 1 => {
                &backlog.frames[std::mem::replace(&mut backlog.taken[n], backlog.frames.len())..]
            }
            _ => &[],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_is_not_given_what_it_is_known_to_have_had() {
        let (mut backlogs, leader) = (Backlogs::new(3), WorkerId(0));
        for number in 1..=3 {
            let team = TeamDelivery { leader, members: 0b111, relay_to: 0b110, number };
            backlogs.push(&team, Some(OpId(number)), &[number as u8], |_, _| unreachable!());
        }
        backlogs.confirm(leader, OpId(2), 0b010);
        backlogs.confirm(leader, OpId(1), 0b010);
        assert_eq!(backlogs.take(WorkerId(1)), [3]);
        assert_eq!(backlogs.take(WorkerId(2)), [1, 2, 3]);
    }

    #[test]
    fn each_member_gets_its_own_frames_once_and_in_order() {
        let (mut rng, mut backlogs) = (fastrand::Rng::with_seed(0), Backlogs::new(8));
        let (mut due, mut given) = (vec![Vec::<u8>::new(); 8], vec![Vec::new(); 8]);
        let mut relay_to = 0b1110;
        for number in 0..5000u64 {
            relay_to = if rng.u8(..50) == 0 { rng.u64(..8) << 1 } else { relay_to };
            let (leader, frame) = (WorkerId(4 * rng.u32(..2)), number.to_le_bytes().repeat(200));
            let team = TeamDelivery { leader, members: 0b1111, relay_to, number };
            backlogs.push(&team, None, &frame, |to, frames| {
                given[to.index()].extend_from_slice(frames)
            });
            team_members(leader, relay_to).for_each(|to| due[to.index()].extend(&frame));
            let worker = rng.usize(..8);
            given[worker].extend_from_slice(backlogs.take(WorkerId(worker as u32)));
            assert_eq!(given[worker].len(), due[worker].len());
        }
        (0..8).for_each(|n| given[n].extend_from_slice(backlogs.take(WorkerId(n as u32))));
        assert!(given == due);
    }
}
