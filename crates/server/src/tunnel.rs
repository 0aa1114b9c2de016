//! A loopback port that stands for a controller elsewhere.
//!
//! The JAX client has neither TLS nor a token. It connects here, is admitted as this process's
//! user, and each of its connections goes on to the controller with the credentials.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use byway_protocol::{Code, Error, Result};
use byway_transport::{
    Address, Credentials, HANDSHAKE_TIMEOUT, Incoming, Listener, Protocol, Role, Stream,
    Unauthenticated, dial,
};
use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::time::timeout;

use crate::refusal::refuse;

const BUFFER_BYTES: usize = 128 << 10;

struct Far {
    controller: Address,
    credentials: Option<Credentials>,
}

/// Opens a tunnel on this loopback port, if the controller lets it in, and gives its address. It
/// serves until its runtime ends.
pub async fn open_tunnel(
    port: u16,
    controller: Address,
    credentials: Option<Credentials>,
) -> Result<SocketAddr> {
    let far = Arc::new(Far { controller, credentials });
    far.dial(Role::Client).await?;
    let listener =
        Listener::open(&Address { host: "127.0.0.1".into(), port }, None, Duration::ZERO).await?;
    let address = listener.address();
    tokio::spawn(listener.serve(move |incoming| far.clone().forward(incoming)));
    Ok(address)
}

impl Far {
    async fn dial(&self, role: Role) -> Result<Stream> {
        dial(&self.controller, role, self.credentials.as_ref()).await
    }

    async fn forward(self: Arc<Self>, incoming: Incoming) {
        match incoming {
            Incoming::Unauthenticated(Unauthenticated { protocol, stream, why }) => {
                refuse(protocol, stream, why).await
            }
            Incoming::Link(handshake) if handshake.role == Role::Worker => {
                let why = format!("this is a tunnel: a worker must join {}", self.controller);
                handshake.refuse(&Error::invalid(why)).await
            }
            Incoming::Link(handshake) => match self.dial(handshake.role).await {
                Ok(far) => {
                    if let Ok(near) = handshake.admit().await {
                        self.splice(near, far).await
                    }
                }
                Err(why) => handshake.refuse(&why).await,
            },
            Incoming::Owner(protocol, near) => {
                let role = if protocol == Protocol::Grpc { Role::Grpc } else { Role::Http };
                match self.dial(role).await {
                    Ok(far) => self.splice(near, far).await,
                    Err(why) => {
                        if protocol == Protocol::Grpc {
                            tracing::warn!("{why}");
                        }
                        let why = Error { code: Code::Unavailable, ..why };
                        let _ = timeout(HANDSHAKE_TIMEOUT, refuse(protocol, near, why)).await;
                    }
                }
            }
        }
    }

    async fn splice(&self, near: Stream, far: Stream) {
        let ((from_near, to_near), (from_far, to_far)) = (split(near), split(far));
        let copied = tokio::try_join!(copy(from_near, to_far), copy(from_far, to_near));
        // The client would only learn that its connection has closed.
        if copied.is_err_and(|error| is_silence(&error)) {
            tracing::warn!("lost the controller at {}: its machine is silent", self.controller);
        }
    }
}

fn is_silence(error: &std::io::Error) -> bool {
    use std::io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
    matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable)
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) -> std::io::Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER_BYTES);
    while from.read_buf(&mut buffer).await? > 0 {
        // TLS gives one record at a time, and each write is a system call.
        while buffer.len() < BUFFER_BYTES
            && let Some(1..) = from.read_buf(&mut buffer).now_or_never().transpose()?
        {}
        to.write_all(&buffer).await?;
        to.flush().await?;
        buffer.clear();
    }
    to.shutdown().await
}
