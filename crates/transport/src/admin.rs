//! Requests to the controller from outside a JAX session.

use bytes::Bytes;
use byway_protocol::{AdminRequest, Result, decode};
use serde::de::DeserializeOwned;

use crate::{Address, Credentials, Inbox, Outbox, Role, dial};

/// A connection for admin requests. It never waits behind a session's queue.
pub struct AdminClient {
    inbox: Inbox,
    outbox: Outbox,
    is_encrypted: bool,
}

impl AdminClient {
    /// Connects to the controller at `address`.
    pub async fn connect(address: &Address, credentials: Option<&Credentials>) -> Result<Self> {
        let stream = dial(address, Role::Client, credentials).await?;
        let is_encrypted = stream.is_encrypted();
        let (inbox, outbox) = stream.into_link();
        Ok(Self { inbox, outbox, is_encrypted })
    }

    /// Whether it uses TLS, in which case the JAX client needs a tunnel to this controller.
    pub fn is_encrypted(&self) -> bool {
        self.is_encrypted
    }

    /// Gives the value that the request names. Not safe to cancel.
    pub async fn call<T: DeserializeOwned>(&mut self, request: &AdminRequest) -> Result<T> {
        self.outbox.send(request);
        let frame = self.inbox.next::<Result<Bytes>>().await;
        decode(&frame.map_err(|error| error.context("lost the controller"))?.message?)
    }
}
