//! Admits connections to a library's listener, whose protocol has no place for a token.
//!
//! A connection from this machine is judged by its user, and any other by its address.

use std::net::{IpAddr, TcpStream};

use byway_protocol::Allowlist;
use parking_lot::RwLock;

use crate::address::canonical;
use crate::auth::peer_uid::{own_user, owner_blocking};
use crate::auth::pending::Origin;
use crate::auth::refusals::RefusalLog;

/// Admits this process's own user, and whoever is on its list.
#[derive(Default)]
pub struct ConnectionFilter {
    allowed: RwLock<Allowlist>,
    log: RefusalLog,
}

impl ConnectionFilter {
    /// Replaces the list.
    pub fn allow(&self, allowed: Allowlist) {
        *self.allowed.write() = allowed;
    }

    /// Judges a connection that has just been accepted, and logs a refusal. Blocks.
    pub fn admits(&self, socket: &TcpStream) -> bool {
        let (Ok(peer), Ok(local)) = (socket.peer_addr(), socket.local_addr()) else { return false };
        let (peer, local) = (canonical(peer), canonical(local));
        let ip = peer.ip();
        // Every user of this machine may send from any of its addresses, which are on the list.
        let is_local = || interface_addresses().any(|(_, address)| address == ip);
        let origin = match ip.is_loopback() || ip == local.ip() || is_local() {
            true => Origin::User(owner_blocking(peer, local)),
            false => Origin::Machine(ip),
        };
        let is_admitted = self.is_allowed(origin);
        if !is_admitted {
            self.log.refused(origin, "only the cluster's workers may take part in its collectives");
        }
        is_admitted
    }

    fn is_allowed(&self, origin: Origin) -> bool {
        let allowed = self.allowed.read();
        match origin {
            Origin::User(Some(user)) => user == own_user() || allowed.users.contains(&user),
            Origin::User(None) => false,
            Origin::Machine(ip) => allowed.addresses.contains(&ip),
        }
    }
}

/// This machine's addresses, each with the name of its interface.
pub fn interface_addresses() -> impl Iterator<Item = (String, IpAddr)> {
    nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|entry| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
        let ip = v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))?;
        Some((entry.interface_name, ip))
    })
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn only_the_own_user_and_those_on_the_list_are_allowed() {
        let (filter, other) = (ConnectionFilter::default(), own_user() + 1);
        let [listed, unlisted] = ["10.0.0.1", "10.0.0.2"].map(|ip| ip.parse().unwrap());
        let users = [Some(own_user()), Some(other), Some(other + 1), None].map(Origin::User);
        let machines = [listed, unlisted].map(Origin::Machine);
        assert_eq!(users.map(|user| filter.is_allowed(user)), [true, false, false, false]);
        assert_eq!(machines.map(|machine| filter.is_allowed(machine)), [false, false]);
        filter.allow(Allowlist { users: [other].into(), addresses: [listed].into() });
        assert_eq!(users.map(|user| filter.is_allowed(user)), [true, true, false, false]);
        assert_eq!(machines.map(|machine| filter.is_allowed(machine)), [true, false]);
    }

    #[test]
    fn a_local_connection_that_has_lost_its_owner_is_refused_whatever_its_address() {
        let (filter, listener) =
            (ConnectionFilter::default(), TcpListener::bind("127.0.0.1:0").unwrap());
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (accepted, peer) = listener.accept().unwrap();
        filter.allow(Allowlist { addresses: [peer.ip()].into(), ..Allowlist::default() });
        assert!(filter.admits(&accepted));
        drop(client);
        assert!(!filter.admits(&accepted));
    }
}
