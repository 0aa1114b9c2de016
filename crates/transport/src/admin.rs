//! Requests to the controller from outside a JAX session.

use bytes::Bytes;
use byway_protocol::{AdminRequest, Error, Result, decode};
use serde::de::DeserializeOwned;

use crate::memory::pool::HUGE_PAGE;
use crate::{Address, Credentials, Inbox, Outbox, Role, dial};

/// The controller may keep the chunks for a replay, and gets memory of this size in one page.
const UPLOAD_CHUNK_BYTES: usize = HUGE_PAGE;

/// A connection for admin requests. It never waits behind a session's queue.
pub struct AdminClient {
    inbox: Inbox,
    outbox: Outbox,
    is_encrypted: bool,
    /// How much of the last payload has yet to be read.
    unread: usize,
}

impl AdminClient {
    /// Connects to the controller at `address`.
    pub async fn connect(address: &Address, credentials: Option<&Credentials>) -> Result<Self> {
        let stream = dial(address, Role::Client, credentials).await?;
        let is_encrypted = stream.is_encrypted();
        let (inbox, outbox) = stream.into_link();
        Ok(Self { inbox, outbox, is_encrypted, unread: 0 })
    }

    /// Whether it uses TLS, in which case the JAX client needs a tunnel to this controller.
    pub fn is_encrypted(&self) -> bool {
        self.is_encrypted
    }

    /// Gives the value that the request names. Not safe to cancel.
    pub async fn call<T: DeserializeOwned>(&mut self, request: &AdminRequest) -> Result<T> {
        self.send(request);
        self.response().await
    }

    /// Begins a request whose [`response`](Self::response) follows bytes.
    pub fn send(&self, request: &AdminRequest) {
        self.outbox.send(request);
    }

    /// Fills `place` with the next bytes of a download. Not safe to cancel.
    pub async fn read_bytes(&mut self, mut place: &mut [u8]) -> Result<()> {
        while !place.is_empty() {
            if self.unread == 0 {
                let (message, len) = self.inbox.message::<Result<Bytes>>().await.map_err(lost)?;
                self.unread = message.map(|_| len)?;
            }
            let len = self.unread.min(place.len());
            let piece = place.split_off_mut(..len).filter(|_| len > 0).ok_or_else(misfit)?;
            self.inbox.payload_into(piece).await.map_err(lost)?;
            self.unread -= len;
        }
        Ok(())
    }

    /// Sends the parts of an upload, a chunk of each in turn, so that all their workers are busy.
    pub async fn write_parts(&mut self, parts: &[Bytes]) -> Result<()> {
        let size = parts.first().map_or(0, Bytes::len);
        for start in (0..size).step_by(UPLOAD_CHUNK_BYTES) {
            for (number, part) in parts.iter().enumerate() {
                let chunk = part.slice(start..size.min(start + UPLOAD_CHUNK_BYTES));
                self.outbox.send_bulk(&Some(number), chunk).await.map_err(lost)?;
            }
        }
        self.outbox.send(&None::<usize>);
        self.response().await
    }

    /// The response that ends a request. Not safe to cancel.
    pub async fn response<T: DeserializeOwned>(&mut self) -> Result<T> {
        if self.unread > 0 {
            return Err(misfit());
        }
        match self.inbox.message::<Result<Bytes>>().await.map_err(lost)? {
            (message, 0) => decode(&message?),
            _ => Err(misfit()),
        }
    }
}

fn lost(error: Error) -> Error {
    error.context("lost the controller")
}

fn misfit() -> Error {
    Error::invalid("a download does not have the size of its array")
}
