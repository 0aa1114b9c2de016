//! What the server holds for each JAX client.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use byway_ifrt::Response;
use byway_protocol::{Code, Error, Result, SessionId};
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, watch};

use super::deposits::Deposits;
use super::downloads::Offers;
use super::gathering::Gathering;
use super::responses::{ResponseSender, Responses};
use super::secret;
use super::tickets::Tickets;
use super::uploads::{RepeatSender, Uploads};

#[derive(Default)]
pub struct Sessions {
    open: FxHashMap<SessionId, Session>,
    /// The sessions by the secret that their host buffers and admin requests come with.
    by_secret: FxHashMap<u64, SessionId>,
    last_id: u64,
}

pub struct Session {
    pub peer: Option<SocketAddr>,
    pub opened: Instant,
    pub secret: u64,
    /// The client's process, if it has the package.
    pub pid: Option<u32>,
    pub responses: Responses,
    pub uploads: Uploads,
    pub offers: Offers,
    pub tickets: Tickets,
    pub deposits: Deposits,
    pub gathering: Arc<Gathering>,
    /// Ends the requests that wait for a compiler.
    pub cancel_compiles: Arc<Notify>,
    /// Its logging levels, which go with each colocated call.
    pub logging: Bytes,
    /// How often Ctrl-C has dropped its queue.
    pub interrupts: u64,
    /// How often its script has been told of a preemption.
    pub preemptions: watch::Sender<u64>,
    alive: watch::Sender<()>,
}

impl Sessions {
    pub fn open(
        &mut self,
        peer: Option<SocketAddr>,
        responses: ResponseSender,
        repeats: RepeatSender,
    ) -> SessionId {
        self.last_id += 1;
        let (id, secret) = (SessionId(self.last_id), secret());
        let (offers, gathering, cancel_compiles, logging, alive) = Default::default();
        let session = Session {
            peer,
            opened: Instant::now(),
            secret,
            pid: None,
            responses: Responses::new(responses),
            uploads: Uploads::new(repeats),
            offers,
            tickets: Tickets::default(),
            deposits: Deposits::default(),
            gathering,
            cancel_compiles,
            logging,
            interrupts: 0,
            preemptions: watch::Sender::new(0),
            alive,
        };
        self.open.insert(id, session);
        self.by_secret.insert(secret, id);
        id
    }

    pub fn close(&mut self, id: SessionId) -> Option<Session> {
        let mut session = self.open.remove(&id)?;
        self.by_secret.remove(&session.secret);
        session.responses.flush();
        Some(session)
    }

    pub fn find(&mut self, id: SessionId) -> Result<&mut Session> {
        self.open.get_mut(&id).ok_or_else(ended)
    }

    pub fn with_secret(&self, secret: u64) -> Result<SessionId> {
        self.by_secret.get(&secret).copied().ok_or_else(ended)
    }

    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (SessionId, &Session)> {
        self.open.iter().map(|(&id, session)| (id, session))
    }
}

impl Session {
    /// Tells the client of as many finished downloads as it may know of at a time.
    pub fn announce_offers(&mut self) {
        while let Some(reply_to) = self.offers.next_to_announce() {
            self.responses.push(reply_to, Ok(Response::Done), false);
        }
    }

    /// Resolves when the session has ended.
    pub fn closed(&self) -> impl Future<Output = ()> + use<> {
        let mut alive = self.alive.subscribe();
        async move { drop(alive.changed().await) }
    }
}

pub fn ended() -> Error {
    Error::new(Code::Cancelled, "the session has ended")
}
