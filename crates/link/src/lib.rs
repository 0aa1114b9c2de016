//! The messages and transports between byway's own processes.
//!
//! A connection opens with a [`Hello`] and then carries frames: a small header beside an optional
//! payload of array bytes. Both ends must be the same version of byway, so the format may change
//! freely between releases.

mod address;
mod aligned;
mod client;
mod colocated;
mod credentials;
mod dial;
mod error;
mod frame;
mod gate;
mod handshake;
mod ids;
mod lobby;
mod message;
mod outbox;
mod output;
mod owner;
mod pages;
mod program;
mod seal;
mod shared;
mod stream;
mod team;
mod work;

pub use address::{Address, DEFAULT_PORT};
pub use aligned::AlignedBuf;
pub use client::{Call, Client};
pub use colocated::{COLOCATED, ColocatedCall, ColocatedQuery, ERRANDS, Errand, Import};
pub use credentials::{Credentials, Grant};
pub use dial::{connect, dial};
pub use error::{Code, Error, Result};
pub use frame::{Frame, FrameReader, decode, encode, encode_frame};
pub use gate::{Arrival, GREETING, Gate, Protocol, Stranger};
pub use handshake::{Hello, Knock, MAGIC, Registration, Role, VERSION, Welcome};
pub use ids::{BufferId, Epoch, OpId, ProgramId, SessionId, Topology, WorkerId};
pub use message::{
    Attribute, Command, DeviceInfo, Launch, Loan, PeerMessage, Query, Question, Report, Stats,
};
pub use outbox::Outbox;
pub use output::{LogLine, LogRequest, Output};
pub use pages::release_unused_buffers;
pub use program::{
    CALLBACK_STREAM, Callbacks, Compiled, FIRST_PREFETCH_STREAM, Inspection, Port, Program,
    Signature, Source,
};
pub use seal::{Seal, admit_readers};
pub use stream::{Stream, keep_alive};
pub use team::{Lead, Members, Shared, Team};
pub use work::{
    Build, CHUNK_BYTES, HASH, HashOrders, INLINE_BYTES, NewBuffer, Origin, Part, Send, ShardRef,
    Shards, Task, Work,
};

/// The half of a connection that frames are read from.
pub type ReadHalf = Box<dyn tokio::io::AsyncRead + std::marker::Send + Unpin>;

/// Reads the frames of one connection.
pub type Inbox = FrameReader<ReadHalf>;
