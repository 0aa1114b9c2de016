//! Where a session's host buffers meet the controller's calls for them. Either may come first.

use bytes::Bytes;
use byway_controller::WorkerSet;
use byway_protocol::{Command, Error, Handle, OpId, Result};
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

/// The most bytes of small buffers that one session may have waiting for their requests.
const EARLY_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Uploads {
    unmatched: FxHashMap<Handle, Unmatched>,
    early_bytes: usize,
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
}

impl Uploads {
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
