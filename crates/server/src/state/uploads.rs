//! Where a session's host buffers meet the controller's calls for them. Either may come first.
//! The buffers of logged uploads stay here, for a replay.

use std::sync::Arc;

use bytes::Bytes;
use byway_controller::WorkerSet;
use byway_protocol::{Command, Error, Handle, OpId, Result};
use rustc_hash::FxHashMap;
use tokio::sync::{mpsc, oneshot, watch};

/// The most bytes of small buffers that one session may have waiting for their requests.
const EARLY_BYTES: usize = 16 << 20;

/// The chunks of a host buffer, once all of them have come.
pub type Kept = Option<Result<Arc<[Vec<Bytes>]>>>;

/// Takes each kept host buffer that is to be sent again.
pub type RepeatSender = mpsc::UnboundedSender<(Route, watch::Receiver<Kept>)>;

pub struct Uploads {
    unmatched: FxHashMap<Handle, Unmatched>,
    early_bytes: usize,
    /// By the op that each upload began as, and the number of the part.
    kept: FxHashMap<OpId, Vec<watch::Receiver<Kept>>>,
    repeats: RepeatSender,
}

enum Unmatched {
    Arrived(Bytes),
    Waiting(oneshot::Sender<Option<Route>>),
    /// With no route if the buffer is to be thrown away.
    Called(Option<Route>),
}

/// Where a host buffer goes.
pub struct Route {
    pub op: OpId,
    pub part: u32,
    pub workers: WorkerSet,
    /// Where it is to be kept as well.
    pub copy: Option<watch::Sender<Kept>>,
}

/// What has come of a call for a host buffer.
pub enum Meeting {
    /// Nothing is left for the caller to do.
    Pending,
    /// It had arrived already, and must now be sent.
    Met(Route, Bytes),
    /// It had been called for already.
    Clash(Route),
}

impl Route {
    pub fn chunk(&self, total: u64) -> Command {
        Command::Chunk { op: self.op, part: self.part, total }
    }

    pub fn keep(&self, chunks: impl FnOnce() -> Result<Vec<Vec<Bytes>>>) {
        if let Some(copy) = &self.copy {
            copy.send_replace(Some(chunks().map(Arc::from)));
        }
    }
}

impl Uploads {
    pub fn new(repeats: RepeatSender) -> Self {
        Self {
            unmatched: FxHashMap::default(),
            early_bytes: 0,
            kept: FxHashMap::default(),
            repeats,
        }
    }

    /// Makes a place for the next part of an upload.
    pub fn expect_copy(&mut self, upload: OpId) -> watch::Sender<Kept> {
        let (copy, kept) = watch::channel(None);
        self.kept.entry(upload).or_default().push(kept);
        copy
    }

    /// Has a part of an earlier upload sent again, as soon as it is whole.
    pub fn repeat(&self, upload: OpId, route: Route) {
        let kept = self.kept[&upload][route.part as usize].clone();
        let _ = self.repeats.send((route, kept));
    }

    pub fn forget(&mut self, uploads: &[OpId]) {
        uploads.iter().for_each(|upload| drop(self.kept.remove(upload)));
    }

    pub fn call_for(&mut self, handle: Handle, route: Option<Route>) -> Meeting {
        match self.unmatched.remove(&handle) {
            Some(Unmatched::Arrived(bytes)) => {
                self.early_bytes -= bytes.len();
                return route.map_or(Meeting::Pending, |route| Meeting::Met(route, bytes));
            }
            Some(Unmatched::Waiting(reader)) => drop(reader.send(route)),
            Some(called) => {
                self.unmatched.insert(handle, called);
                return route.map_or(Meeting::Pending, Meeting::Clash);
            }
            None => drop(self.unmatched.insert(handle, Unmatched::Called(route))),
        }
        Meeting::Pending
    }

    /// Notes that a host buffer has begun to arrive, or is here `whole`. Gives the wait for its
    /// route, unless it has been kept.
    pub fn arrive(
        &mut self,
        handle: Handle,
        whole: Option<&Bytes>,
    ) -> Result<Option<oneshot::Receiver<Option<Route>>>> {
        let (sender, called) = oneshot::channel();
        match (self.unmatched.remove(&handle), whole) {
            (Some(Unmatched::Called(route)), _) => drop(sender.send(route)),
            (Some(first), _) => {
                self.unmatched.insert(handle, first);
                return Err(Error::invalid(format!("host buffer {handle} was sent twice")));
            }
            (None, Some(bytes)) if self.early_bytes < EARLY_BYTES => {
                self.early_bytes += bytes.len();
                self.unmatched.insert(handle, Unmatched::Arrived(Bytes::copy_from_slice(bytes)));
                return Ok(None);
            }
            (None, _) => drop(self.unmatched.insert(handle, Unmatched::Waiting(sender))),
        }
        Ok(Some(called))
    }
}
