//! A connection's bytes: plain TCP on loopback, TLS beyond it.

use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{
    AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, ReadBuf,
};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;

use crate::address::canonical;
use crate::{FrameReader, Inbox, Outbox, ReadHalf};

/// How long a connection to another machine is idle before the kernel probes it, and then again.
const PROBE: Duration = Duration::from_secs(3);

/// The most that a heartbeat or an abort waits for in this process, and about as much in the kernel.
pub const FRAGMENT_BYTES: usize = 256 << 10;

/// The most that TLS reads or writes in one system call. It is meant to stay in a core's cache.
const TLS_BUFFER_BYTES: usize = 128 << 10;

/// An open connection.
pub enum Stream {
    /// Between processes of one user on one machine.
    Plain(TcpStream),
    /// Between holders of the same credentials.
    Tls(Box<TlsStream<BufReader<TcpStream>>>),
}

impl Stream {
    /// A socket for TLS to read from. By itself, rustls would make a system call for every 4 KiB.
    pub(crate) fn buffered(socket: TcpStream) -> BufReader<TcpStream> {
        BufReader::with_capacity(TLS_BUFFER_BYTES, socket)
    }

    pub(crate) fn encrypted(mut tls: TlsStream<BufReader<TcpStream>>) -> Self {
        match &mut tls {
            TlsStream::Client(tls) => tls.get_mut().1.set_buffer_limit(Some(TLS_BUFFER_BYTES)),
            TlsStream::Server(tls) => tls.get_mut().1.set_buffer_limit(Some(TLS_BUFFER_BYTES)),
        }
        Self::Tls(Box::new(tls))
    }

    /// The socket that carries it.
    pub fn socket(&self) -> &TcpStream {
        match self {
            Self::Plain(socket) => socket,
            Self::Tls(tls) => tls.get_ref().0.get_ref(),
        }
    }

    /// Whether it is TLS.
    pub fn is_encrypted(&self) -> bool {
        matches!(self, Self::Tls(_))
    }

    /// The address of this end.
    pub fn local_address(&self) -> io::Result<SocketAddr> {
        self.socket().local_addr().map(canonical)
    }

    /// The address of the other end.
    pub fn peer_address(&self) -> io::Result<SocketAddr> {
        self.socket().peer_addr().map(canonical)
    }

    /// Has the connection reset when it is dropped. A worker that has been given up must not be
    /// sent what the kernel still holds for it, once the network is back.
    pub fn discard_on_close(&self) -> io::Result<()> {
        SockRef::from(self.socket()).set_linger(Some(Duration::ZERO))
    }

    /// Carries frames from here on.
    pub fn into_link(self) -> (Inbox, Outbox) {
        self.split(None)
    }

    /// Like [`into_link`](Self::into_link), with the urgent lane that a link between the controller
    /// and a worker needs.
    pub fn into_control_link(self) -> (Inbox, Outbox) {
        // Nothing can pass what the kernel has taken, which would otherwise be megabytes.
        let _ = SockRef::from(self.socket()).set_tcp_notsent_lowat(FRAGMENT_BYTES as u32);
        self.split(Some(FRAGMENT_BYTES))
    }

    fn split(self, fragment_bytes: Option<usize>) -> (Inbox, Outbox) {
        let (reader, outbox): (ReadHalf, _) = match self {
            Self::Plain(socket) => {
                let (reader, writer) = socket.into_split();
                (Box::new(reader), Outbox::start(writer, fragment_bytes))
            }
            tls => {
                let (reader, writer) = tokio::io::split(tls);
                (Box::new(reader), Outbox::start(writer, fragment_bytes))
            }
        };
        (FrameReader::new(reader, u64::MAX), outbox)
    }

    /// Ends the connection once the other end has. Closing with unread bytes would reset it, which
    /// may destroy what was last sent.
    pub async fn linger(mut self) {
        let mut unwanted = [0; 1024];
        let _ = self.shutdown().await;
        while let Ok(1..) = self.read(&mut unwanted).await {}
    }

    /// The first bytes, which stay unread. There are none if the other end has hung up.
    pub(crate) async fn peek<'a>(&mut self, first: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let count = match self {
            Self::Plain(socket) => socket.peek(first).await?,
            Self::Tls(tls) => io::Read::read(&mut tls.fill_buf().await?, first)?,
        };
        Ok(&first[..count])
    }
}

/// Has the kernel break a connection whose other machine has been silent for `silence_timeout`. A process
/// that is merely suspended keeps its connections, since its kernel goes on answering.
///
/// With `is_read`, this holds also while bytes wait to be sent. The other process must then never
/// leave its socket full for that long.
pub fn keep_alive<'a>(
    socket: impl Into<SockRef<'a>>,
    silence_timeout: Duration,
    is_read: bool,
) -> io::Result<()> {
    let socket = socket.into();
    // The kernel allows no more.
    let probes = (silence_timeout.as_secs() / PROBE.as_secs()).clamp(1, 127) as u32;
    let keepalive = TcpKeepalive::new().with_time(PROBE).with_interval(PROBE).with_retries(probes);
    socket.set_tcp_keepalive(&keepalive)?;
    socket.set_tcp_user_timeout(is_read.then(|| silence_timeout.min(Duration::from_secs(1 << 20))))
}

macro_rules! either {
    ($stream:expr, $inner:ident => $call:expr) => {
        match $stream {
            Stream::Plain($inner) => $call,
            Stream::Tls($inner) => $call,
        }
    };
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match either!(self.get_mut(), inner => Pin::new(inner).poll_read(cx, buf)) {
            // A process that dies sends no TLS goodbye. All that we carry states its own length.
            Poll::Ready(Err(error)) if error.kind() == ErrorKind::UnexpectedEof => Ok(()).into(),
            other => other,
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        either!(self.get_mut(), inner => Pin::new(inner).poll_write(cx, buf))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        either!(self.get_mut(), inner => Pin::new(inner).poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self.get_mut(), inner => Pin::new(inner).poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self.get_mut(), inner => Pin::new(inner).poll_shutdown(cx))
    }
}
