//! Calls to the controller from outside a JAX session.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Address, Credentials, Inbox, Outbox, Result, Role, dial};

/// A named request, answered by a `Result<Bytes>` before the next one is read.
#[derive(Debug, Serialize, Deserialize)]
pub struct Call {
    /// What is asked for, such as `status`.
    pub name: String,
    /// Its arguments, in a form that the name decides.
    pub body: Bytes,
}

/// A connection that makes [`Call`]s. It never waits behind a session's queue.
pub struct Client {
    inbox: Inbox,
    outbox: Outbox,
    is_encrypted: bool,
}

impl Client {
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

    /// Makes one call. Not safe to cancel.
    pub async fn call(&mut self, name: &str, body: Bytes) -> Result<Bytes> {
        self.outbox.send(&Call { name: name.into(), body });
        self.inbox.next().await.map_err(|error| error.context("lost the controller"))?.message
    }
}
