//! Pieces of shards between workers.
//!
//! The worker that needs a piece asks for it, usually before it is ready, and the holder answers
//! when it is. So neither side ever holds bytes that no task wants.

mod same_host;

use std::collections::hash_map::Entry;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use byway_protocol::{
    ControllerRequest, Error, OpId, PeerMessage, ReadToken, Result, WorkerId, decode,
};
use byway_transport::{Credentials, Inbox, Outbox, Role, remote_read};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{OnceCell, oneshot};

use self::same_host::Lender;
use crate::Uplink;

type Tag = (OpId, u64);
type Awaited = FxHashMap<Tag, oneshot::Sender<Bytes>>;

pub struct Peers {
    uplink: Uplink,
    credentials: Option<Credentials>,
    meetings: Mutex<FxHashMap<Tag, Meeting>>,
    links: Mutex<FxHashMap<WorkerId, Arc<OnceCell<Link>>>>,
}

/// Whichever of a request and its piece came first.
enum Meeting {
    Wanted(Arc<Lender>),
    Offered(oneshot::Sender<Arc<Lender>>),
}

/// A connection to a worker that has pieces for this one.
struct Link {
    outbox: Outbox,
    /// `None` once the connection has broken.
    awaited: Arc<Mutex<Option<Awaited>>>,
    reader: tokio::task::AbortHandle,
}

/// Runs a closure when a future is dropped or done.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl Peers {
    pub fn new(uplink: Uplink, credentials: Option<Credentials>) -> Self {
        remote_read::admit_readers(std::os::unix::process::parent_id());
        Self { uplink, credentials, meetings: Mutex::default(), links: Mutex::default() }
    }

    /// Safe to cancel.
    pub async fn offer(
        &self,
        op: OpId,
        tag: u64,
        piece: impl Future<Output = Result<Bytes>>,
    ) -> Result<()> {
        let (sender, asker) = oneshot::channel();
        let _withdraw = Finally(|| drop(self.meetings.lock().remove(&(op, tag))));
        let earlier = self.meetings.lock().insert((op, tag), Meeting::Offered(sender));
        let lender = match earlier {
            Some(Meeting::Wanted(lender)) => lender,
            _ => {
                asker.await.map_err(|_| Error::invalid(format!("piece {tag} was offered twice")))?
            }
        };
        lender.send(op, tag, piece.await?).await
    }

    /// Safe to cancel.
    pub async fn fetch(&self, from: WorkerId, op: OpId, tag: u64) -> Result<Bytes> {
        let broken =
            |why: &str| Error::secondary(format!("cannot fetch from worker {from}: {why}"));
        let cell = {
            let mut links = self.links.lock();
            let cell = links.entry(from).or_default();
            if cell.get().is_some_and(|link| link.awaited.lock().is_none()) {
                *cell = Arc::default();
            }
            cell.clone()
        };
        let link =
            cell.get_or_try_init(|| self.connect(from)).await.map_err(|e| broken(&e.message))?;
        let (sender, piece) = oneshot::channel();
        link.awaited.lock().as_mut().map(|awaited| awaited.insert((op, tag), sender));
        link.outbox.send(&PeerMessage::Want(op, tag));
        let _take_back = Finally(|| {
            if link.awaited.lock().as_mut().and_then(|awaited| awaited.remove(&(op, tag))).is_some()
            {
                link.outbox.send(&PeerMessage::Forget(op, tag));
            }
        });
        piece.await.map_err(|_| broken("the connection closed"))
    }

    /// Drops the connection to a lost worker, which may be frozen and never close it.
    pub fn forget(&self, worker: WorkerId) {
        self.links.lock().remove(&worker);
    }

    async fn connect(&self, worker: WorkerId) -> Result<Link> {
        let address = self.uplink.ask(ControllerRequest::Locate(worker)).await?;
        let address = decode::<SocketAddr>(&address)?.into();
        let (inbox, outbox) =
            byway_transport::connect(&address, Role::Peer, self.credentials.as_ref()).await?;
        let awaited = Arc::new(Mutex::new(Some(Awaited::default())));
        let (waiting, replies) = (awaited.clone(), outbox.clone());
        let reader = tokio::spawn(async move {
            let Err(error) = take_pieces(inbox, &replies, &waiting).await;
            tracing::debug!("the link to worker {worker} has ended: {error}");
            replies.abort();
            *waiting.lock() = None;
        });
        Ok(Link { outbox, awaited, reader: reader.abort_handle() })
    }

    /// Serves a worker that wants pieces of this one, until its connection ends.
    pub async fn serve(&self, (mut inbox, outbox): (Inbox, Outbox)) {
        let lender = Arc::new(Lender::new(outbox));
        while let Ok(frame) = inbox.next().await {
            let mut meetings = self.meetings.lock();
            match frame.message {
                PeerMessage::Want(op, tag) => match meetings.remove(&(op, tag)) {
                    Some(Meeting::Offered(holder)) => _ = holder.send(lender.clone()),
                    _ => _ = meetings.insert((op, tag), Meeting::Wanted(lender.clone())),
                },
                PeerMessage::Forget(op, tag) => {
                    if let Entry::Occupied(entry) = meetings.entry((op, tag))
                        && matches!(entry.get(), Meeting::Wanted(..))
                    {
                        entry.remove();
                    }
                }
                PeerMessage::Accept => lender.accepted(),
                PeerMessage::Return(op, tag) => lender.returned(op, tag),
                _ => break,
            }
        }
        lender.close();
        let is_its = |m: &Meeting| matches!(m, Meeting::Wanted(by) if Arc::ptr_eq(by, &lender));
        self.meetings.lock().retain(|_, meeting| !is_its(meeting));
    }
}

async fn take_pieces(
    mut inbox: Inbox,
    outbox: &Outbox,
    awaited: &Mutex<Option<Awaited>>,
) -> Result<Infallible> {
    let mut holder: Option<ReadToken> = None;
    loop {
        let frame = inbox.next().await?;
        let (key, piece) = match (frame.message, &holder) {
            (PeerMessage::Invite(token), _) => {
                holder = Some(token)
                    .filter(remote_read::is_valid)
                    .inspect(|_| outbox.send(&PeerMessage::Accept));
                continue;
            }
            (PeerMessage::Piece(op, tag), _) => ((op, tag), frame.payload),
            (PeerMessage::Lent { op, tag, address, len }, Some(holder)) => {
                let piece = same_host::copy(holder.clone(), address, len).await?;
                outbox.send(&PeerMessage::Return(op, tag));
                ((op, tag), piece)
            }
            (other, _) => return Err(Error::invalid(format!("a holder has sent {other:?}"))),
        };
        if let Some(asker) = awaited.lock().as_mut().and_then(|all| all.remove(&key)) {
            let _ = asker.send(piece);
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.reader.abort();
        self.outbox.abort();
    }
}
