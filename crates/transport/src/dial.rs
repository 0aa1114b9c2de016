//! Opens links, and only to a listener that proves to be the cluster's.

use std::net::SocketAddr;
use std::time::Duration;

use byway_protocol::{Code, Error, Result};
use rustls::AlertDescription;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::auth::handshake::{foreign, introduce};
use crate::auth::peer_uid::{own_user, owner};
use crate::{Address, Credentials, HANDSHAKE_TIMEOUT, Inbox, Outbox, Role, Stream};

/// How long one of a name's addresses is tried while there are others left.
const TURN: Duration = Duration::from_secs(3);

/// Opens a link to a controller or a peer.
pub async fn connect(
    address: &Address,
    role: Role,
    credentials: Option<&Credentials>,
) -> Result<(Inbox, Outbox)> {
    Ok(dial(address, role, credentials).await?.into_link())
}

/// A connection whose handshake is done. If trying again may help, the error is `UNAVAILABLE`.
pub async fn dial(
    address: &Address,
    role: Role,
    credentials: Option<&Credentials>,
) -> Result<Stream> {
    let open = async {
        let targets = address.resolve().await?;
        if let Some(credentials) = credentials
            && let Some(mut stream) = encrypt(reach(&targets).await?, credentials).await?
        {
            introduce(&mut stream, role, Some(credentials)).await?;
            return Ok(stream);
        }
        plain(targets, role, credentials.is_some()).await
    };
    let late = |_| {
        Error::new(Code::Unavailable, format!("no answer in {} s", HANDSHAKE_TIMEOUT.as_secs()))
    };
    let opened = timeout(HANDSHAKE_TIMEOUT, open).await.map_err(late).and_then(|opened| opened);
    opened.map_err(|error| error.context(format_args!("cannot connect to {address}")))
}

/// Gives `None` if the listener has no credentials.
async fn encrypt(socket: TcpStream, credentials: &Credentials) -> Result<Option<Stream>> {
    let error = match credentials.connect(socket).await {
        Ok(stream) => return Ok(Some(stream)),
        Err(error) => error,
    };
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        None => Err(error.into()),
        Some(rustls::Error::AlertReceived(AlertDescription::UnrecognisedName)) => Ok(None),
        Some(rustls::Error::InvalidCertificate(_)) => Err(unauthenticated(format_args!(
            "its certificate is not trusted: it was not started with the credentials in {}",
            credentials.path().display()
        ))),
        Some(_) => Err(foreign()),
    }
}

async fn plain(mut targets: Vec<SocketAddr>, role: Role, has_credentials: bool) -> Result<Stream> {
    targets.retain(|target| target.ip().is_loopback() || target.ip().is_unspecified());
    if targets.is_empty() {
        return Err(unauthenticated(match has_credentials {
            true => "it has no certificate: it was started without credentials",
            false => {
                "an address beyond loopback takes the cluster's credentials: \
                 give --credentials FILE or set BYWAY_CREDENTIALS"
            }
        }));
    }
    let mut stream = Stream::Plain(reach(&targets).await?);
    introduce(&mut stream, role, None).await?;
    // Anyone can listen on a free port, and a worker runs whatever its controller sends. This comes
    // after the verdict because a socket has no owner until it has been accepted.
    match owner(stream.peer_address()?, stream.local_address()?).await {
        Some(user) if user == own_user() || user == 0 => Ok(stream),
        Some(user) => Err(Error::new(
            Code::PermissionDenied,
            format!("PERMISSION_DENIED: what listens there belongs to another user (uid {user})"),
        )),
        None => Err(Error::new(Code::Unavailable, "the kernel does not say whose socket it is")),
    }
}

async fn reach(targets: &[SocketAddr]) -> Result<TcpStream> {
    let (last, others) = targets.split_last().expect("an address has a target");
    let mut reached = None;
    for target in others {
        if let Ok(Ok(socket)) = timeout(TURN, TcpStream::connect(target)).await {
            reached = Some(socket);
            break;
        }
    }
    let socket = match reached {
        Some(socket) => socket,
        None => TcpStream::connect(last).await?,
    };
    socket.set_nodelay(true)?;
    Ok(socket)
}

fn unauthenticated(why: impl std::fmt::Display) -> Error {
    Error::new(Code::Unauthenticated, format!("UNAUTHENTICATED: {why}"))
}
