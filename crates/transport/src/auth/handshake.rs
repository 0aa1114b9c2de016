//! How a link opens: magic bytes, a [`Hello`], and the other end's verdict.

use std::io::ErrorKind;
use std::time::Duration;

use bytes::Buf;
use byway_protocol::{Code, Error, Result, VERSION, decode};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{Credentials, Stream, encode_frame, keep_alive};

/// The first bytes of a link, by which the controller tells it from gRPC on the same port.
pub const MAGIC: &[u8; 8] = b"\0byway\r\n";

const HELLO_BYTES: u32 = 4 << 10;

/// The first frame. The version comes first, so that every release can read it.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    version: String,
    role: Role,
    /// Only ever sent within TLS.
    token: Option<String>,
}

/// The answer: how long a silent network is to be borne, or why not. Every release can read the why.
type Verdict = Result<Duration, String>;

/// Who is connecting.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// A command or the client package, to the controller. It sends admin requests.
    Client,
    /// A worker, to the controller. It sends its registration and waits to be welcomed.
    Worker,
    /// A worker, to another that has shards for it.
    Peer,
    /// A tunnel, to the controller. gRPC follows instead of frames.
    Grpc,
    /// A tunnel, to the controller. HTTP follows instead of frames.
    Http,
    /// The leader of a [`Team`](crate::Team), to a member.
    Leader,
}

/// A link that may come in, and waits for its verdict.
pub struct Handshake {
    /// Who it says it is.
    pub role: Role,
    pub(crate) stream: Stream,
    pub(crate) silence_timeout: Duration,
}

impl Handshake {
    /// Lets it in.
    pub async fn admit(mut self) -> Result<Stream> {
        send(&mut self.stream, &[], &Verdict::Ok(self.silence_timeout)).await?;
        // A suspended client leaves its socket full, and a worker never does.
        let is_read = matches!(self.role, Role::Worker | Role::Peer | Role::Leader);
        watch(&self.stream, self.silence_timeout, is_read)?;
        Ok(self.stream)
    }

    /// Sends it away with this reason.
    pub async fn refuse(self, why: &Error) {
        refuse(self.stream, why).await;
    }
}

/// The connecting end's part.
pub(crate) async fn introduce(
    stream: &mut Stream,
    role: Role,
    credentials: Option<&Credentials>,
) -> Result<()> {
    let token = credentials.filter(|_| stream.is_encrypted()).map(|c| c.token().to_owned());
    send(stream, MAGIC, &Hello { version: VERSION.into(), role, token }).await?;
    let verdict: Verdict = decode(&receive(stream).await?).map_err(|_| foreign())?;
    let silence_timeout = verdict.map_err(|why| Error::invalid(printable(&why)))?;
    watch(stream, silence_timeout, true)
}

/// Reads a role and its token. The inner error is a reason that the other end can be told.
pub(crate) async fn hear(stream: &mut Stream) -> Result<Result<(Role, Option<String>)>> {
    let mut magic = [0; MAGIC.len()];
    stream.read_exact(&mut magic).await?;
    if magic != *MAGIC {
        return Err(foreign());
    }
    let hello = receive(stream).await?;
    let version = printable(&decode::<String>(&hello)?);
    Ok(match decode::<Hello>(&hello) {
        Ok(Hello { role, token, .. }) if version == VERSION => Ok((role, token)),
        _ => Err(Error::new(
            Code::FailedPrecondition,
            format!(
                "the cluster runs byway {VERSION}, which cannot talk to {}byway {version}",
                if version == VERSION { "another build of " } else { "" }
            ),
        )),
    })
}

pub(crate) async fn refuse(mut stream: Stream, why: &Error) {
    let why = match why.code {
        Code::PermissionDenied => format!("PERMISSION_DENIED: {why}"),
        Code::Unauthenticated => format!("UNAUTHENTICATED: {why}"),
        _ => why.to_string(),
    };
    let _ = send(&mut stream, &[], &Verdict::Err(why)).await;
    let _ = stream.shutdown().await;
}

pub(crate) fn foreign() -> Error {
    Error::new(Code::FailedPrecondition, "the other end is not byway")
}

fn watch(stream: &Stream, silence_timeout: Duration, is_read: bool) -> Result<()> {
    let peer = stream.peer_address()?.ip();
    if !peer.is_loopback() && peer != stream.local_address()?.ip() {
        keep_alive(stream.socket(), silence_timeout, is_read)?;
    }
    Ok(())
}

/// A peer's text ends up in logs and on terminals.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

async fn send(stream: &mut Stream, first: &[u8], message: &impl Serialize) -> Result<()> {
    let mut bytes = first.to_vec();
    encode_frame(message, 0, &mut bytes);
    stream.write_all(&bytes).await?;
    Ok(stream.flush().await?)
}

/// The header of one small frame. Not a byte more is read, since what follows may not be frames.
async fn receive(stream: &mut Stream) -> Result<Vec<u8>> {
    let closed = |error: std::io::Error| match error.kind() {
        ErrorKind::UnexpectedEof => Error::new(Code::Unavailable, "it hung up without an answer"),
        _ => error.into(),
    };
    let mut prefix = [0; 12];
    stream.read_exact(&mut prefix).await.map_err(closed)?;
    let mut prefix = &prefix[..];
    let (length @ ..=HELLO_BYTES, 0) = (prefix.get_u32_le(), prefix.get_u64_le()) else {
        return Err(foreign());
    };
    let mut header = vec![0; length as usize];
    stream.read_exact(&mut header).await.map_err(closed)?;
    Ok(header)
}
