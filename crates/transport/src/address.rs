//! Addresses as people type them.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::str::FromStr;

use byway_protocol::{Code, Error};

/// The port of a cluster when none is named.
pub const DEFAULT_PORT: u16 = 29000;

const SCHEMES: [&str; 3] = ["grpc", "http", "https"];

/// A host and a port. Parses with or without `grpc://` and a port, as a name, IPv4 or IPv6.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    /// A name or an IP address, without brackets.
    pub host: String,
    /// The TCP port.
    pub port: u16,
}

impl Address {
    /// Everything that the host stands for, which is at least one address.
    pub async fn resolve(&self) -> Result<Vec<SocketAddr>, Error> {
        let unknown = |why: &dyn fmt::Display| {
            Error::new(Code::Unavailable, format!("the name {} is unknown ({why})", self.host))
        };
        let found = tokio::net::lookup_host((self.host.as_str(), self.port)).await;
        let found: Vec<_> = found.map_err(|error| unknown(&error))?.map(canonical).collect();
        if found.is_empty() { Err(unknown(&"it has no address")) } else { Ok(found) }
    }
}

/// An IPv6 socket shows an IPv4 address in a form of its own.
pub(crate) fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(typed: &str) -> Result<Self, Error> {
        let refuse = |why: &str| Error::invalid(format!("{typed:?} is not an address: {why}"));
        let text = typed.trim().trim_end_matches('/');
        let text = match text.split_once("://") {
            None => text,
            Some((scheme, rest)) if SCHEMES.contains(&&*scheme.to_lowercase()) => rest,
            Some(_) => return Err(refuse("write HOST:PORT or grpc://HOST:PORT")),
        };
        let (host, port) = match text.rsplit_once(':') {
            Some(split) if text.parse::<Ipv6Addr>().is_err() && !text.ends_with(']') => {
                (split.0, split.1.parse().map_err(|_| refuse("the port must be 0 to 65535"))?)
            }
            _ => (text, DEFAULT_PORT),
        };
        let host = host.strip_prefix('[').and_then(|h| h.strip_suffix(']')).unwrap_or(host);
        let is_name = host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        match host {
            "" if text.is_empty() => Err(refuse("it is empty")),
            "" => Ok(Self { host: "127.0.0.1".into(), port }),
            _ if is_name || host.parse::<Ipv6Addr>().is_ok() => {
                Ok(Self { host: host.into(), port })
            }
            _ => Err(refuse("the host is neither a name nor an IP address")),
        }
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_parse_as_people_type_them() {
        for (typed, meant) in [
            ("head", "head:29000"),
            (" grpc://head-1.local:81/ ", "head-1.local:81"),
            ("HTTP://127.0.0.1:5", "127.0.0.1:5"),
            (":7", "127.0.0.1:7"),
            ("::1", "[::1]:29000"),
            ("[::1]", "[::1]:29000"),
            ("grpc://[::1]:9", "[::1]:9"),
        ] {
            assert_eq!(typed.parse::<Address>().unwrap().to_string(), meant);
        }
        for typed in ["", "head:", "head:70000", "ftp://head", "a b", "a:b:1"] {
            assert!(typed.parse::<Address>().is_err(), "{typed}");
        }
    }
}
