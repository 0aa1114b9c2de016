//! Who may read which page.

use std::net::IpAddr;

use base64::Engine;
use byway_protocol::{Code, Error, Result};
use byway_transport::{Address, Stream};
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HOST};

use crate::options::Options;

/// What is known of a connection before its first request.
pub struct Visitor {
    standing: Result<()>,
    local: IpAddr,
    is_on_this_machine: bool,
    pub is_encrypted: bool,
}

impl Visitor {
    pub fn new(stream: &Stream, standing: Result<()>) -> Option<Self> {
        Some(Self {
            standing,
            local: stream.local_address().ok()?.ip(),
            is_on_this_machine: stream.peer_address().ok()?.ip().is_loopback(),
            is_encrypted: stream.is_encrypted(),
        })
    }

    pub fn is_admitted(&self) -> bool {
        self.standing.is_ok()
    }

    /// Whether it may have this path.
    pub fn check(&self, options: &Options, path: &str, headers: &HeaderMap) -> Result<()> {
        let unauthenticated = |why| Err(Error::new(Code::Unauthenticated, why));
        if let (Some(credentials), Some(token)) = (&options.credentials, token(headers)) {
            // No web site can have a browser send this, so any name of this machine will do.
            return match credentials.grant(&token) {
                _ if !self.is_encrypted => unauthenticated("a token is taken only over https"),
                Some(_) => Ok(()),
                None => unauthenticated("the token is not this cluster's"),
            };
        }
        // These hold no names or messages, and probes and scrapers run as other users.
        let is_open = matches!(path, "/healthz" | "/readyz")
            || (path == "/metrics" && self.is_on_this_machine);
        match &self.standing {
            Err(why) if !is_open && why.code == Code::Unauthenticated => unauthenticated(
                "this page takes a token, over https: `byway credentials monitoring-token FILE` \
                 prints one, for use as a bearer token or a password",
            ),
            Err(why) if !is_open => Err(why.clone()),
            _ if self.is_own(headers, &options.listen) => Ok(()),
            _ => Err(Error::new(
                Code::PermissionDenied,
                "the Host header does not name this controller: use its address or localhost",
            )),
        }
    }

    /// A web site can point a name of its own at this address, and then read it from a visitor's
    /// browser. Any port is taken, since a tunnel changes that.
    fn is_own(&self, headers: &HeaderMap, listen: &Address) -> bool {
        let host = headers.get(HOST).and_then(|host| host.to_str().ok()?.parse().ok());
        let Some(Address { host, .. }) = host else { return false };
        let machine = nix::unistd::gethostname().unwrap_or_default();
        match host.parse::<IpAddr>() {
            Ok(ip) => ip.is_loopback() || ip.is_unspecified() || ip == self.local,
            Err(_) => ["localhost", &listen.host, &machine.to_string_lossy()]
                .iter()
                .any(|own| host.trim_end_matches('.').eq_ignore_ascii_case(own)),
        }
    }
}

/// A bearer token, or the password that a browser has asked for.
fn token(headers: &HeaderMap) -> Option<String> {
    let (scheme, value) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("basic") {
        return Some(value.trim().into());
    }
    let pair = base64::engine::general_purpose::STANDARD.decode(value.trim()).ok()?;
    Some(String::from_utf8_lossy(&pair).split_once(':')?.1.into())
}
