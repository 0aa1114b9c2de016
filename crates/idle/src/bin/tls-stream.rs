//! A bare stream of bytes through relays, which shows what TLS and the sockets cost by themselves.
//!
//! It uses the same TLS library as byway, and none of byway's code. A hop to a loopback address is
//! plain. The last process holds an array, and the first is a contestant of the benchmarks that
//! sends or fetches it. Both ends use the same memory in every round.

use std::io::{self, BufReader, IoSlice, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Parser;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};

const ELEMENTS: usize = 64 << 20;
const ONE: [u8; 4] = 1f32.to_ne_bytes();
const RELAY_BYTES: usize = 256 << 10;

/// As much as byway's TLS reads or writes in one system call.
const TLS_BUFFER_BYTES: usize = 128 << 10;

/// The byte that starts a round.
const UPLOAD: u8 = 0;
const DOWNLOAD: u8 = 1;

#[derive(Parser)]
struct Flags {
    /// A file of `byway credentials create`, for its certificate and key.
    credentials: PathBuf,
    /// Where the process before this one connects.
    #[arg(long)]
    listen: Option<SocketAddr>,
    /// Where the next process listens.
    #[arg(long)]
    connect: Option<SocketAddr>,
}

trait Duplex: Read + Write {}
impl<T: Read + Write> Duplex for T {}
type Hop = Box<dyn Duplex>;

fn main() -> Result<()> {
    let Flags { credentials, listen, connect } = Flags::parse();
    let next = connect.map(|address| dial(address, &credentials)).transpose()?;
    match (listen.map(|address| accept(address, &credentials)).transpose()?, next) {
        (Some(before), Some(next)) => relay(before, next),
        (Some(before), None) => hold(before),
        (None, next) => contest(next.context("give --listen, --connect or both")?),
    }
}

fn contest(mut next: Hop) -> Result<()> {
    let (ones, mut fetched) = (ONE.repeat(ELEMENTS), ONE.repeat(ELEMENTS));
    println!("\"ready\"");
    for line in io::stdin().lines() {
        let (work, count): (String, usize) = serde_json::from_str(&line?)?;
        let mut seconds = 0.0;
        for _ in 0..count {
            fetched.fill(0);
            let began = Instant::now();
            send(&mut next, &[UPLOAD])?;
            send(&mut next, &ones)?;
            receive(&mut next)?;
            let uploaded = Instant::now();
            send(&mut next, &[DOWNLOAD])?;
            next.read_exact(&mut fetched)?;
            let took = if work == "upload" { uploaded - began } else { uploaded.elapsed() };
            seconds += took.as_secs_f64();
        }
        let ones = fetched.as_chunks().0.iter().filter(|&&element| element == ONE).count();
        println!("[{seconds}, {ones}]");
    }
    Ok(())
}

fn relay(mut before: Hop, mut next: Hop) -> Result<()> {
    let mut buffer = vec![0; RELAY_BYTES];
    let mut pass = |from: &mut Hop, to: &mut Hop| {
        (0..ELEMENTS * ONE.len() / RELAY_BYTES)
            .try_for_each(|_| from.read_exact(&mut buffer).and_then(|()| send(to, &buffer)))
    };
    while let Ok(work) = receive(&mut before) {
        send(&mut next, &[work])?;
        if work == UPLOAD {
            pass(&mut before, &mut next)?;
            send(&mut before, &[receive(&mut next)?])?;
        } else {
            pass(&mut next, &mut before)?;
        }
    }
    Ok(())
}

fn hold(mut before: Hop) -> Result<()> {
    let mut array = vec![0; ELEMENTS * ONE.len()];
    while let Ok(work) = receive(&mut before) {
        if work == UPLOAD {
            before.read_exact(&mut array)?;
            send(&mut before, &[work])?;
        } else {
            send(&mut before, &array)?;
        }
    }
    Ok(())
}

fn send(to: &mut Hop, bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).and_then(|()| to.flush())
}

fn receive(from: &mut Hop) -> io::Result<u8> {
    let mut byte = [0];
    from.read_exact(&mut byte).map(|()| byte[0])
}

fn accept(address: SocketAddr, credentials: &Path) -> Result<Hop> {
    let listener = TcpListener::bind(address)?;
    println!("{}", listener.local_addr()?);
    let (socket, _) = listener.accept()?;
    socket.set_nodelay(true)?;
    if address.ip().is_loopback() {
        return Ok(Box::new(socket));
    }
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(
            vec![CertificateDer::from_pem_file(credentials)?],
            PrivateKeyDer::from_pem_file(credentials)?,
        )?;
    let mut tls = ServerConnection::new(Arc::new(config))?;
    tls.set_buffer_limit(Some(TLS_BUFFER_BYTES));
    Ok(Box::new(StreamOwned::new(tls, Buffered::new(socket))))
}

fn dial(address: SocketAddr, credentials: &Path) -> Result<Hop> {
    let socket = TcpStream::connect(address)?;
    socket.set_nodelay(true)?;
    if address.ip().is_loopback() {
        return Ok(Box::new(socket));
    }
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(credentials)?)?;
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let mut tls = ClientConnection::new(Arc::new(config), "byway".try_into()?)?;
    tls.set_buffer_limit(Some(TLS_BUFFER_BYTES));
    Ok(Box::new(StreamOwned::new(tls, Buffered::new(socket))))
}

#[allow(deprecated, reason = "it is the one that byway uses")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// A socket whose reads are buffered.
struct Buffered(BufReader<TcpStream>);

impl Buffered {
    fn new(socket: TcpStream) -> Self {
        Self(BufReader::with_capacity(TLS_BUFFER_BYTES, socket))
    }
}

impl Read for Buffered {
    fn read(&mut self, place: &mut [u8]) -> io::Result<usize> {
        self.0.read(place)
    }
}

impl Write for Buffered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.get_mut().write_vectored(slices)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
