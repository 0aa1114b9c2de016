//! Chooses the address on which a worker listens, so that all the others can reach it.
//!
//! A worker offers the address from which it reaches the controller. For one on the controller's
//! own machine that may be loopback, and it then gets the address by which the others know this
//! machine. The workers' addresses also decide who may connect to their collectives.

use std::collections::BTreeMap;
use std::net::IpAddr;

use byway_protocol::{Allowlist, Code, Error, Result, WorkerId};

use crate::Controller;

/// What is known of a worker's place in the network.
#[derive(Debug, Clone, Copy)]
pub struct WorkerAddress {
    /// Where it listens, or would.
    pub ip: IpAddr,
    /// Whether that is no longer the controller's to choose.
    pub is_settled: bool,
    /// The controller's end of its link.
    pub via: IpAddr,
}

/// The addresses of the slots that are taken, grouped by all that decides who can connect to them.
#[derive(Default)]
pub struct Addresses(BTreeMap<[bool; 4], BTreeMap<WorkerId, WorkerAddress>>);

impl Addresses {
    pub fn set(&mut self, worker: WorkerId, address: Option<WorkerAddress>) {
        self.0.values_mut().for_each(|alike| _ = alike.remove(&worker));
        if let Some(new) = address {
            let kind = [new.ip.is_loopback(), new.ip.is_ipv4(), new.is_open(), new.is_remote()];
            self.0.entry(kind).or_default().insert(worker, new);
        }
    }

    /// Fails if a worker at this address could not connect to one of them.
    pub fn check(&self, new: &WorkerAddress) -> Result<()> {
        let mut first = Vec::from_iter(self.0.values().filter_map(BTreeMap::first_key_value));
        first.sort_unstable_by_key(|(worker, _)| **worker);
        first.into_iter().try_for_each(|(_, other)| new.check(other))
    }
}

impl WorkerAddress {
    fn is_open(&self) -> bool {
        self.ip.is_loopback() && !self.is_settled
    }

    fn is_remote(&self) -> bool {
        !self.via.is_loopback() && !self.ip.is_loopback() && self.ip != self.via
    }

    /// Fails if the two could not connect to each other.
    pub fn check(&self, other: &Self) -> Result<()> {
        let is_shut_in =
            |one: &Self, two: &Self| one.ip.is_loopback() && two.is_remote() && !one.is_open();
        let why = if is_shut_in(self, other) || is_shut_in(other, self) {
            "no other machine can reach loopback"
        } else if !self.is_open() && !other.is_open() && self.ip.is_ipv4() != other.ip.is_ipv4() {
            "Gloo cannot mix IPv4 and IPv6"
        } else {
            return Ok(());
        };
        let message = format!(
            "this worker is at {} and another at {}, but {why}: choose their addresses with \
             --advertise",
            self.ip, other.ip
        );
        Err(Error::new(Code::FailedPrecondition, message))
    }

    /// The address for those of all these workers that leave the choice to the controller.
    pub fn choose(all: &[Self]) -> Option<IpAddr> {
        let outward = all.iter().find(|other| other.is_remote()).map(|other| other.via);
        let settled = all.iter().find(|other| !other.is_open()).map(|other| other.ip);
        outward.or(settled).or(all.first().map(|first| first.ip))
    }

    pub fn settle(&mut self, choice: Option<IpAddr>) {
        self.ip = choice.filter(|_| self.is_open()).unwrap_or(self.ip);
        self.is_settled = true;
    }
}

impl Controller {
    /// A user's id means something only on its own machine.
    pub(crate) fn allowlist(&self, worker: WorkerId) -> Allowlist {
        let own = self.slots()[worker.index()].registration.as_ref().expect("it has joined");
        let taken = self.slots().iter().filter(|slot| slot.is_taken());
        let mut allowed = Allowlist::default();
        for other in taken.flat_map(|slot| &slot.registration) {
            let boot_id = &other.machine.boot_id;
            let is_local =
                other.host == own.host || (!boot_id.is_empty() && *boot_id == own.machine.boot_id);
            allowed.users.extend(is_local.then_some(other.machine.user));
            allowed.addresses.extend(other.machine.addresses.iter().chain([&other.ip]));
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(ip: &str, via: &str) -> WorkerAddress {
        WorkerAddress { ip: ip.parse().unwrap(), is_settled: false, via: via.parse().unwrap() }
    }

    #[test]
    fn a_worker_beside_the_controller_leaves_loopback_if_others_are_elsewhere() {
        let (mut local, mut remote) = (address("::1", "::1"), address("10.0.0.2", "10.0.0.1"));
        local.check(&remote).unwrap();
        let all = [local, remote];
        local.settle(WorkerAddress::choose(&all));
        remote.settle(WorkerAddress::choose(&all));
        assert_eq!([local.ip.to_string(), remote.ip.to_string()], ["10.0.0.1", "10.0.0.2"]);
    }

    #[test]
    fn workers_that_could_not_connect_are_refused() {
        let all = [address("127.0.0.1", "127.0.0.1"), address("::1", "::1")];
        let mut local = all[1];
        local.settle(WorkerAddress::choose(&all));
        assert_eq!(local.ip, all[0].ip);
        let remote = address("10.0.0.2", "10.0.0.1");
        assert!(remote.check(&local).unwrap_err().message.contains("reach loopback"));
        assert!(remote.check(&address("fd00::3", "fd00::1")).unwrap_err().message.contains("IPv6"));
    }
}
