//! Every TCP listener of byway: finds out what a connection is, and whether it may come in.
//!
//! On loopback, the user who runs this process gets in. With credentials, so does whoever has the
//! token. A listener beyond loopback goes by the token alone, because a container's or a proxy's
//! forwarded connections may look like its user's own.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use byway_protocol::{Code, Error, Result};
use nix::sys::resource::{Resource, getrlimit};
use socket2::{Domain, Socket, Type};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use super::handshake;
use crate::address::canonical;
use crate::auth::peer_uid::{own_user, owner};
use crate::auth::pending::{Origin, PendingConnections};
use crate::auth::refusals::RefusalLog;
use crate::{Address, Credentials, Grant, Handshake, MAGIC, Stream};

/// A connection that has not been admitted this long after it opened is dropped.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

const PENDING_CONNECTIONS: u64 = 1024;
const BACKLOG: i32 = 4096;

/// The first byte of TLS.
const TLS_HANDSHAKE: u8 = 0x16;
/// The fatal alert `unrecognized_name`, by which a listener says that it has no credentials.
const NO_TLS: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 112];

/// A listener.
pub struct Listener {
    listener: TcpListener,
    address: SocketAddr,
    policy: Policy,
}

struct Policy {
    credentials: Option<Credentials>,
    admits_owner: bool,
    silence_timeout: Duration,
    pending: PendingConnections,
    log: RefusalLog,
}

/// A connection, and what is known of it.
pub enum Incoming {
    /// A link that has proved itself.
    Link(Handshake),
    /// One of the owner's that is no link.
    Owner(Protocol, Stream),
    /// Any other that is no link. Its handler is cancelled once it has stayed too long.
    Unauthenticated(Unauthenticated),
}

/// What a connection speaks, if it is no link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    /// HTTP/2.
    Grpc,
    /// HTTP/1.
    Http,
}

/// A connection that has not proved itself, and is to be told so in its own protocol.
pub struct Unauthenticated {
    /// What it speaks.
    pub protocol: Protocol,
    /// The connection.
    pub stream: Stream,
    /// Why it is not admitted.
    pub why: Error,
}

impl Listener {
    /// Starts listening. Links to other machines break when those have been silent for `silence_timeout`.
    pub async fn open(
        address: &Address,
        credentials: Option<Credentials>,
        silence_timeout: Duration,
    ) -> Result<Self> {
        let open = async {
            let mut targets = address.resolve().await?;
            // A machine's own name often stands for a loopback address as well.
            let wants_loopback = credentials.is_none();
            targets.sort_by_key(|target| target.ip().is_loopback() != wants_loopback);
            targets.retain(|target| !wants_loopback || target.ip().is_loopback());
            let mut listeners = targets.into_iter().map(listen);
            let first = listeners.next().ok_or_else(|| {
                let why = "whoever connects can run code on the workers, so an address beyond \
                           loopback takes credentials: make them with `byway credentials create \
                           FILE`, and give --credentials FILE";
                Error::new(Code::PermissionDenied, why)
            })?;
            Ok(first.or_else(|error| listeners.find_map(Result::ok).ok_or(error))?)
        };
        let listener: Result<TcpListener> = open.await;
        let listener =
            listener.map_err(|e| e.context(format_args!("cannot listen on {address}")))?;
        let address = listener.local_addr()?;
        let files = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        let policy = Policy {
            credentials,
            admits_owner: address.ip().is_loopback(),
            silence_timeout,
            pending: PendingConnections::new((files / 4).clamp(1, PENDING_CONNECTIONS) as usize),
            log: RefusalLog::default(),
        };
        Ok(Self { listener, address, policy })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Runs `handle` for each connection, in a task of its own. Never returns.
    pub async fn serve<F>(self, handle: impl Fn(Incoming) -> F + Send + Sync + 'static)
    where
        F: Future<Output = ()> + Send,
    {
        let shared = Arc::new((self.policy, handle));
        loop {
            match self.listener.accept().await {
                Ok((socket, peer)) => {
                    let shared = shared.clone();
                    tokio::spawn(async move {
                        let (policy, handle) = &*shared;
                        policy.receive(socket, canonical(peer), handle).await
                    });
                    // Whoever has lost its place must close before the next one takes a descriptor.
                    tokio::task::yield_now().await;
                }
                Err(error) => {
                    shared.0.log.write(format!("cannot accept a connection: {error}"));
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }
}

fn listen(target: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(target), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    if target.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&target.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

impl Policy {
    async fn receive<F: Future<Output = ()>>(
        &self,
        socket: TcpStream,
        peer: SocketAddr,
        handle: &impl Fn(Incoming) -> F,
    ) -> Option<()> {
        socket.set_nodelay(true).ok()?;
        let user = owner(peer, canonical(socket.local_addr().ok()?)).await;
        let origin =
            if peer.ip().is_loopback() { Origin::User(user) } else { Origin::Machine(peer.ip()) };
        let screen = async {
            match self.screen(socket, origin).await {
                Ok(Some(Incoming::Unauthenticated(peer))) => {
                    // The JAX client retries in silence for minutes, so the reason must be said here.
                    if peer.protocol == Protocol::Grpc {
                        self.log.refused(origin, &peer.why);
                    }
                    handle(Incoming::Unauthenticated(peer)).await;
                }
                Ok(admitted) => return admitted,
                Err(error) => tracing::debug!("dropped a connection from {peer}: {error}"),
            }
            None
        };
        let admitted =
            self.pending.enter(origin).hold(timeout(HANDSHAKE_TIMEOUT, screen)).await?.ok()??;
        handle(admitted).await;
        Some(())
    }

    /// Gives `None` for a connection that has been dealt with.
    async fn screen(&self, socket: TcpStream, origin: Origin) -> Result<Option<Incoming>> {
        let mut buffer = [0; 2];
        let is_tls = socket.peek(&mut buffer).await? > 0 && buffer[0] == TLS_HANDSHAKE;
        let mut stream = match &self.credentials {
            Some(credentials) if is_tls => credentials.accept(socket).await?,
            _ => Stream::Plain(socket),
        };
        if is_tls && !stream.is_encrypted() {
            stream.write_all(&NO_TLS).await?;
            stream.linger().await;
            return Ok(None);
        }
        let protocol = match stream.peek(&mut buffer).await? {
            [] => return Ok(None),
            [first, ..] if *first == MAGIC[0] => return self.screen_link(stream, origin).await,
            first if b"PRI".starts_with(first) => Protocol::Grpc,
            [b'A'..=b'Z', ..] => Protocol::Http,
            _ => return Err(handshake::foreign()),
        };
        Ok(Some(match self.judge(origin, None) {
            Ok(()) => Incoming::Owner(protocol, stream),
            Err(why) => Incoming::Unauthenticated(Unauthenticated { protocol, stream, why }),
        }))
    }

    async fn screen_link(&self, mut stream: Stream, origin: Origin) -> Result<Option<Incoming>> {
        let hello = handshake::hear(&mut stream).await?;
        match hello.and_then(|(role, token)| self.judge(origin, token.as_deref()).map(|()| role)) {
            Ok(role) => Ok(Some(Incoming::Link(Handshake {
                role,
                stream,
                silence_timeout: self.silence_timeout,
            }))),
            Err(why) => {
                self.log.refused(origin, &why);
                handshake::refuse(stream, &why).await;
                Ok(None)
            }
        }
    }

    fn judge(&self, origin: Origin, token: Option<&str>) -> Result<()> {
        let (code, why) = match (&self.credentials, token) {
            (Some(own), Some(token)) if own.grant(token) == Some(Grant::Use) => return Ok(()),
            (_, Some(_)) => (Code::Unauthenticated, "the token is not this cluster's"),
            _ if self.admits_owner && origin == Origin::User(Some(own_user())) => return Ok(()),
            (None, _) => {
                (Code::PermissionDenied, "only the user who started this cluster may use it")
            }
            (Some(_), None) => (
                Code::Unauthenticated,
                "this cluster takes a token: give its credentials to byway, with \
                 --credentials FILE or BYWAY_CREDENTIALS",
            ),
        };
        Err(Error::new(code, why))
    }
}
