//! Pieces between workers on one machine: the asker copies them straight out of the holder's memory.
//!
//! That is one copy where a socket makes two, and the holder's core stays free. If the system does
//! not allow it, the pieces go through the socket.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use bytes::Bytes;
use byway_protocol::{CHUNK_BYTES, Error, INLINE_BYTES, OpId, PeerMessage, ReadToken, Result};
use byway_transport::{AlignedBuf, Outbox, remote_read};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use crate::blocking;

/// The holder's end of a connection from an asker.
pub struct Lender {
    outbox: Outbox,
    /// Random while the leases are valid. An asker reads it after each piece.
    token: Box<AtomicU64>,
    is_neighbour: AtomicBool,
    /// `None` once the connection has ended.
    leases: Mutex<Option<FxHashMap<(OpId, u64), Lease>>>,
}

/// The bytes, which stay also if their task is cancelled, and what tells that task of their return.
type Lease = (Bytes, oneshot::Sender<()>);

impl Lender {
    /// Invites the asker to read this process's memory.
    pub fn new(outbox: Outbox) -> Self {
        let token = Box::new(AtomicU64::new(0));
        remote_read::issue(&token)
            .into_iter()
            .for_each(|token| outbox.send(&PeerMessage::Invite(token)));
        Self {
            outbox,
            token,
            is_neighbour: false.into(),
            leases: Mutex::new(Some(Default::default())),
        }
    }

    /// Notes that the asker has accepted.
    pub fn accepted(&self) {
        self.is_neighbour.store(true, SeqCst);
    }

    /// Waits until a piece has left this process. Safe to cancel.
    pub async fn send(&self, op: OpId, tag: u64, piece: Bytes) -> Result<()> {
        let broken = || Error::secondary("cannot send to another worker: the connection closed");
        if piece.len() <= INLINE_BYTES {
            self.outbox.send_with(&PeerMessage::Piece(op, tag), &piece);
            return Ok(());
        }
        if !self.is_neighbour.load(SeqCst) {
            let sent = self.outbox.send_bulk(&PeerMessage::Piece(op, tag), piece);
            return sent.await.map_err(|_| broken());
        }
        let (address, len) = (piece.as_ptr().expose_provenance(), piece.len());
        let (done, returned) = oneshot::channel();
        self.leases.lock().as_mut().ok_or_else(broken)?.insert((op, tag), (piece, done));
        self.outbox.send(&PeerMessage::Lent { op, tag, address, len });
        returned.await.map_err(|_| broken())
    }

    pub fn returned(&self, op: OpId, tag: u64) {
        let lease = self.leases.lock().as_mut().and_then(|leases| leases.remove(&(op, tag)));
        lease.map(|(_, done)| done.send(()));
    }

    /// Ends the connection and its leases. An asker that is still reading finds the token broken.
    pub fn close(&self) {
        self.outbox.abort();
        self.token.store(0, SeqCst);
        *self.leases.lock() = None;
    }
}

/// A copy of a piece that a holder has lent.
pub async fn copy(holder: ReadToken, address: usize, len: usize) -> Result<Bytes> {
    let copy = move || {
        let mut piece = AlignedBuf::to_overwrite(len)?;
        match remote_read::copy(&holder, address, &mut piece) {
            true => Ok(piece.freeze()),
            false => Err(Error::secondary("another worker's memory has gone")),
        }
    };
    if len <= CHUNK_BYTES { copy() } else { blocking(copy).await }
}

#[cfg(test)]
mod tests {
    use byway_transport::FrameReader;

    use super::*;

    #[tokio::test]
    async fn a_loan_outlives_its_task_and_cannot_be_read_once_the_connection_has_ended() {
        let (near, far) = tokio::io::duplex(1 << 10);
        let (lender, mut inbox) = (Lender::new(Outbox::new(near)), FrameReader::new(far, 1 << 10));
        let mut next = async || inbox.next::<PeerMessage>().await.unwrap().message;
        let PeerMessage::Invite(token) = next().await else { panic!("no invitation") };
        assert!(
            remote_read::is_valid(&token)
                && !remote_read::is_valid(&ReadToken {
                    machine: "another".into(),
                    ..token.clone()
                })
        );
        lender.accepted();

        let piece: Bytes = (0..3 * CHUNK_BYTES).map(|n| (n % 251) as u8).collect();
        let cancelled =
            futures_util::FutureExt::now_or_never(lender.send(OpId(1), 2, piece.clone()));
        assert!(cancelled.is_none() && !piece.is_unique());
        let PeerMessage::Lent { address, len, .. } = next().await else { panic!("no lease") };
        assert_eq!(copy(token.clone(), address, len).await.unwrap(), piece);

        lender.close();
        assert!(piece.is_unique() && copy(token, address, len).await.is_err());
    }
}
