//! Tells which user is at the other end of a loopback connection.
//!
//! The stock JAX client can send no credentials, but the kernel knows who owns each socket.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::BufMut;
use socket2::{Domain, Socket, Type};

/// From `linux/sock_diag.h`.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const HEADER_BYTES: usize = 16;
const REQUEST_BYTES: usize = HEADER_BYTES + 56;

/// The user who has the socket at `peer` open, if that is on loopback and connected to `local`.
pub async fn owner(peer: SocketAddr, local: SocketAddr) -> Option<u32> {
    if !peer.ip().is_loopback() {
        return None;
    }
    match look_up(peer, local) {
        Ok(user) => user,
        Err(_) => tokio::task::spawn_blocking(move || search_tables(peer, local)).await.ok()?,
    }
}

/// Like [`owner`], for a `peer` at any address of this machine. Blocks.
pub fn owner_blocking(peer: SocketAddr, local: SocketAddr) -> Option<u32> {
    look_up(peer, local).unwrap_or_else(|_| search_tables(peer, local))
}

/// The user who runs this process.
pub fn own_user() -> u32 {
    nix::unistd::geteuid().as_raw()
}

/// Fails if only a search can tell.
fn look_up(peer: SocketAddr, local: SocketAddr) -> io::Result<Option<u32>> {
    // A kernel without socket diagnostics answers as if there were no such socket.
    static HAS_DIAGNOSTICS: AtomicBool = AtomicBool::new(false);
    match ask_kernel(peer, local) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && HAS_DIAGNOSTICS.load(Relaxed) => {
            Ok(None)
        }
        answer => answer.inspect(|_| HAS_DIAGNOSTICS.store(true, Relaxed)),
    }
}

/// Sends an `inet_diag_req_v2` for one socket. The answer is ready when the call returns.
fn ask_kernel(peer: SocketAddr, local: SocketAddr) -> io::Result<Option<u32>> {
    let mut request = Vec::with_capacity(REQUEST_BYTES);
    request.put_u32_ne(REQUEST_BYTES as u32);
    request.put_u16_ne(SOCK_DIAG_BY_FAMILY);
    request.put_u16_ne(libc::NLM_F_REQUEST as u16);
    request.put_bytes(0, 8);
    // This also finds an IPv6 socket that is connected to an IPv4 address, as gRPC's are.
    let family = if peer.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    request.put_slice(&[family as u8, libc::IPPROTO_TCP as u8, 0, 0]);
    let any_state = u32::MAX;
    request.put_u32_ne(any_state);
    let ports = [peer.port().to_be_bytes(), local.port().to_be_bytes()].concat();
    request.put_slice(&ports);
    for octets in [peer, local].map(octets) {
        request.put_slice(&octets);
        request.put_bytes(0, 16 - octets.len());
    }
    let (any_interface, any_cookie) = (0, u64::MAX);
    request.put_u32_ne(any_interface);
    request.put_u64_ne(any_cookie);

    let (domain, protocol) = (Domain::from(libc::AF_NETLINK), libc::NETLINK_SOCK_DIAG.into());
    let mut socket = Socket::new(domain, Type::DGRAM.nonblocking(), Some(protocol))?;
    socket.send(&request)?;
    let mut reply = [0; 512];
    let length = socket.read(&mut reply)?;
    let body = &reply[HEADER_BYTES..];
    let word = |at: usize| u32::from_ne_bytes(body[at..][..4].try_into().expect("it is 4 bytes"));
    if reply[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() || length < HEADER_BYTES + 72 {
        return Err(io::Error::from_raw_os_error((word(0) as i32).wrapping_neg()));
    }
    // Without such a connection the kernel describes whatever listens at `peer`, which has no second
    // port. And a socket that has been closed, and so has no inode, may be listed as root's.
    let (user, inode) = (word(64), word(68));
    Ok((body[4..8] == ports && inode != 0).then_some(user))
}

/// Takes 10 ms or more, since the kernel prints every socket of the machine.
fn search_tables(peer: SocketAddr, local: SocketAddr) -> Option<u32> {
    let mapped = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => SocketAddr::new(ip.to_ipv6_mapped().into(), address.port()),
        IpAddr::V6(_) => address,
    };
    let tables = [("/proc/net/tcp", peer, local), ("/proc/net/tcp6", mapped(peer), mapped(local))];
    // The kernel writes a table in pieces, and may skip a row when sockets come and go in between.
    tables.iter().cycle().take(6).find_map(|&(path, peer, local)| {
        find(&std::fs::read_to_string(path).ok()?, &spell(peer), &spell(local))
    })
}

fn find(table: &str, from: &str, to: &str) -> Option<u32> {
    table.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, own, other, _, _, _, _, user, _, inode, ..] if (own, other) == (from, to) => {
            user.parse().ok().filter(|_| inode != "0")
        }
        _ => None,
    })
}

/// As the kernel prints it: each 32 bits of the address in the machine's byte order.
fn spell(address: SocketAddr) -> String {
    let octets = octets(address);
    let words =
        octets.as_chunks().0.iter().map(|&word| format!("{:08X}", u32::from_ne_bytes(word)));
    format!("{}:{:04X}", words.collect::<String>(), address.port())
}

fn octets(address: SocketAddr) -> Vec<u8> {
    match address.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Shutdown, TcpListener, TcpStream};

    use super::*;

    #[test]
    fn only_an_open_connection_has_an_owner() {
        let both = |peer, local| {
            let searched = search_tables(peer, local);
            // Some kernels have no socket diagnostics.
            assert_eq!(ask_kernel(peer, local).unwrap_or(searched), searched);
            searched
        };
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let local = listener.local_addr().unwrap();
        let client = TcpStream::connect(local).unwrap();
        let (_accepted, peer) = listener.accept().unwrap();
        assert_eq!(both(peer, local), Some(own_user()));
        assert_eq!(both(local, peer), Some(own_user()));
        assert_eq!(both(local, "127.0.0.1:1".parse().unwrap()), None);
        client.shutdown(Shutdown::Write).unwrap();
        assert_eq!(both(peer, local), Some(own_user()));
        drop(client);
        assert_eq!(both(peer, local), None);
    }
}
