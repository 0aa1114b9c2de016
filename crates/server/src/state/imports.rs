//! The modules that every worker imports, such as those that register FFI kernels.
//!
//! A worker asks for the list before it reports that it is ready, so a replacement has them all.

use bytes::Bytes;
use byway_protocol::{Import, SessionId, encode};

/// The cluster's own, and then those of the open sessions.
pub struct Imports(Vec<Import>);

impl Imports {
    pub fn new(own: &[String]) -> Self {
        Self(own.iter().cloned().map(Import::Local).collect())
    }

    pub fn add(&mut self, session: SessionId, request: Bytes) {
        self.0.push(Import::Shipped(session, request));
    }

    pub fn remove(&mut self, session: SessionId, request: &Bytes) {
        let is_it =
            |one: &Import| matches!(one, Import::Shipped(s, r) if (*s, r) == (session, request));
        self.0.iter().rposition(is_it).map(|index| self.0.remove(index));
    }

    pub fn end_session(&mut self, session: SessionId) {
        self.0.retain(|import| !matches!(import, Import::Shipped(own, _) if *own == session));
    }

    /// The answer to a worker that starts.
    pub fn encode(&self) -> Bytes {
        encode(&self.0)
    }
}
