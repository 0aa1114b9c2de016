//! Processes that have started and wait for a slot.
//!
//! A spare is a process whose [`Event::Join`](crate::Event::Join) has not been answered yet. It gets
//! the first slot that falls free and suits it. It sends heartbeats unasked, so that a slot is not
//! given to one that is frozen.

use std::net::IpAddr;
use std::time::Instant;

use byway_protocol::{Code, Error, Registration, SpareStatus, WorkerId};

use crate::addresses::WorkerAddress;
use crate::liveness::SILENT_BEATS;
use crate::{Action, Controller, MembershipChange, Process, RequestId};

pub struct Spare {
    pub id: RequestId,
    pub registration: Registration,
    /// Whether it has had to wait.
    pub has_waited: bool,
    /// The controller's end of its connection.
    local_ip: IpAddr,
    since: Instant,
    silent_beats: u32,
}

impl Spare {
    pub fn address(&self) -> WorkerAddress {
        let Registration { ip, is_advertised, .. } = self.registration;
        WorkerAddress { ip, is_settled: is_advertised, via: self.local_ip }
    }

    /// One that waits for this very slot comes before one that could take any other.
    fn rank(&self) -> (bool, bool) {
        (self.silent_beats > 2, self.registration.slot.is_none())
    }
}

impl Controller {
    /// The processes that wait for a slot, oldest first.
    pub fn spares(&self) -> Vec<SpareStatus> {
        let status = |Spare { registration, since, .. }: &Spare| SpareStatus {
            pid: registration.pid,
            host: registration.host.clone(),
            devices: registration.devices,
            slot: registration.slot,
            seconds: (self.now - *since).as_secs_f64(),
        };
        self.spares.iter().map(status).collect()
    }

    /// Gives a process a slot, keeps it as a spare, or refuses it if no slot would ever suit it.
    pub(crate) fn join(&mut self, id: RequestId, registration: Registration, local_ip: IpAddr) {
        let process = Process::of(&registration);
        let new = Spare {
            id,
            registration,
            has_waited: false,
            local_ip,
            since: self.now,
            silent_beats: 0,
        };
        if let Some(spare) = self.place(new) {
            self.spares.push(Spare { has_waited: true, ..spare });
            self.actions.push_back(Action::Standby(id, self.config.heartbeat_interval()));
            self.actions.push_back(Action::Membership(MembershipChange::SpareWaiting(process)));
            self.notices.must_review = true;
        } else {
            // The topology may have been fixed by it.
            self.review_spares();
        }
    }

    /// Gives the free slots to spares, and refuses those for which the cluster has no use.
    pub(crate) fn review_spares(&mut self) {
        let mut spares = std::mem::take(&mut self.spares);
        spares.sort_by_key(Spare::rank);
        self.spares = spares.into_iter().filter_map(|spare| self.place(spare)).collect();
        self.spares.sort_by_key(|spare| spare.id);
    }

    /// The best spare for a slot, other than those that are `claimed`.
    pub(crate) fn successor(&self, worker: WorkerId, claimed: &[RequestId]) -> Option<RequestId> {
        let suitable = self.spares.iter().filter(|spare| {
            !claimed.contains(&spare.id) && self.membership.suits(worker, &spare.registration)
        });
        suitable.min_by_key(|spare| spare.rank()).map(|spare| spare.id)
    }

    pub(crate) fn take_spare(&mut self, id: RequestId) -> Option<Spare> {
        Some(self.spares.remove(self.spares.iter().position(|spare| spare.id == id)?))
    }

    pub(crate) fn hear_spare(&mut self, id: RequestId) {
        self.spares.iter_mut().filter(|spare| spare.id == id).for_each(|it| it.silent_beats = 0);
    }

    pub(crate) fn drop_spare(&mut self, id: RequestId, cause: &str) {
        let Some(spare) = self.take_spare(id) else { return };
        // With this code, one that has only been suspended joins again.
        let error = Error::new(Code::Unavailable, format!("it is no longer a spare: {cause}"));
        self.respond(id, Err(error));
        let lost = MembershipChange::SpareLost(Process::of(&spare.registration), cause.into());
        self.actions.push_back(Action::Membership(lost));
        self.notices.must_review = true;
    }

    pub(crate) fn drop_silent_spares(&mut self, cause: &str) {
        self.spares.iter_mut().for_each(|spare| spare.silent_beats += 1);
        let silent = self.spares.iter().filter(|spare| spare.silent_beats > SILENT_BEATS);
        for id in Vec::from_iter(silent.map(|spare| spare.id)) {
            self.drop_spare(id, cause);
        }
    }

    /// Gives the process back if it must wait.
    fn place(&mut self, new: Spare) -> Option<Spare> {
        let slot = self.membership.choose_slot(&new.registration);
        match slot.and_then(|slot| self.check_address(&new).map(|()| slot)) {
            Ok(Some(worker)) => self.admit(worker, new),
            Ok(None) => return Some(new),
            Err(error) => {
                let Registration { host, pid, .. } = &new.registration;
                let line = format!("refused a worker on {host} (pid {pid}): {error}");
                self.actions.push_back(Action::Warn(line));
                self.respond(new.id, Err(error));
            }
        }
        None
    }
}
