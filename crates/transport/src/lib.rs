//! The connections between byway's own processes, and the memory that array bytes travel in.
//!
//! A *link* is such a connection. It opens with a [`Hello`] and then carries frames: a message of
//! `byway_protocol` beside an optional payload of array bytes.

mod address;
mod admin;
mod auth;
mod dial;
mod frame;
mod memory;
mod outbox;
mod peers;
mod stream;
mod team;
mod threads;

pub use address::{Address, DEFAULT_PORT};
pub use admin::AdminClient;
pub use auth::allowlist::{ConnectionFilter, interface_addresses};
pub use auth::credentials::{Credentials, Grant};
pub use auth::handshake::{Handshake, Hello, MAGIC, Role};
pub use auth::listener::{HANDSHAKE_TIMEOUT, Incoming, Listener, Protocol, Unauthenticated};
pub use dial::{connect, dial};
pub use frame::{Frame, FrameReader, encode_frame};
pub use memory::aligned::AlignedBuf;
pub use memory::pool::release_unused_buffers;
pub use memory::remote_read;
pub use outbox::Outbox;
pub use peers::Peers;
pub use stream::{FRAGMENT_BYTES, Stream, keep_alive};
pub use team::{Relayed, Team};
pub use threads::blocking;

/// The half of a connection that frames are read from.
pub type ReadHalf = Box<dyn tokio::io::AsyncRead + Send + Unpin>;

/// Reads the frames of one connection.
pub type Inbox = FrameReader<ReadHalf>;
