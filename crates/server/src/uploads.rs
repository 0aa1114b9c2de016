//! Passes host buffers from clients on to the workers.
//!
//! A buffer races the request that uses it. A small one that wins is kept until then. A large one
//! is not read until the controller has sent its upload to the workers, and then only as fast as
//! they take it, so uploads pass in request order and this process holds a chunk or two of each.

use std::sync::{Arc, Once};

use bytes::Bytes;
use byway_array::DeviceList;
use byway_controller::WorkerSet;
use byway_ifrt::{Handle, Upload};
use byway_link::{
    CHUNK_BYTES, Code, Command, Error, INLINE_BYTES, Loan, OpId, Outbox, Part, Query, Result, Seal,
    SessionId, WorkerId,
};
use futures_util::future::{OptionFuture, join_all};
use futures_util::{Stream, TryStreamExt};
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use crate::hub::{Hub, State};

/// The most bytes of small buffers that one session may have waiting for their requests.
const EARLY_BYTES: usize = 16 << 20;

/// The uploads whose bytes are not all on their way.
#[derive(Default)]
pub struct Uploads(FxHashMap<OpId, Job>);

struct Job {
    session: SessionId,
    /// The parts that have not been called for.
    parts: Vec<(Handle, WorkerSet)>,
    unsent: usize,
}

/// A session's host buffers that have come without being called for, or the reverse.
#[derive(Default)]
pub struct Inbound {
    meetings: FxHashMap<Handle, Meeting>,
    early_bytes: usize,
}

enum Meeting {
    Arrived(Bytes),
    Waiting(oneshot::Sender<Option<Route>>),
    /// With no route if the buffer is to be thrown away.
    Called(Option<Route>),
}

struct Route {
    op: OpId,
    part: u32,
    workers: WorkerSet,
}

impl State {
    /// Queues an upload and binds its handle, to the error if it is refused.
    pub fn upload(
        &mut self,
        session: SessionId,
        Upload { result, spec, parts }: Upload,
    ) -> Result<()> {
        let handles: Vec<Handle> = parts.iter().map(|part| part.host_buffer).collect();
        let submit = || {
            let (mut routes, mut orders) = (Vec::new(), Vec::new());
            for part in parts {
                let workers =
                    self.controller.workers_of(&DeviceList::new(part.devices.clone())?)?;
                routes.push((part.host_buffer, workers));
                orders.push(Part { devices: part.devices, strides: part.strides });
            }
            let (op, array) = self.controller.upload(session, spec, orders)?;
            self.uploads.0.insert(op, Job { session, unsent: routes.len(), parts: routes });
            Ok(vec![array])
        };
        let array: Result<_> = submit();
        if array.is_err() {
            handles.into_iter().for_each(|handle| self.discard(session, handle));
        }
        self.controller.bind(session, &[result], array)
    }

    /// Calls for the parts of an upload that its workers now expect.
    pub fn feed(&mut self, op: OpId) {
        let Some(job) = self.uploads.0.get_mut(&op) else { return };
        let session = job.session;
        for ((handle, workers), part) in std::mem::take(&mut job.parts).into_iter().zip(0..) {
            self.call_for(session, handle, Some(Route { op, part, workers }));
        }
    }

    pub fn abandon(&mut self, op: OpId) {
        let Some(job) = self.uploads.0.remove(&op) else { return };
        job.parts.into_iter().for_each(|(handle, _)| self.discard(job.session, handle));
    }

    /// Takes a host buffer only to throw it away, since refusing it would end the client's session.
    pub fn discard(&mut self, session: SessionId, handle: Handle) {
        self.call_for(session, handle, None);
    }

    fn call_for(&mut self, session: SessionId, handle: Handle, route: Option<Route>) {
        let Some(Inbound { meetings, early_bytes }) = self.inbound(session) else { return };
        match (meetings.remove(&handle), route) {
            (Some(Meeting::Arrived(bytes)), route) => {
                *early_bytes -= bytes.len();
                route.into_iter().for_each(|route| self.send_whole(&route, &bytes));
            }
            (Some(Meeting::Waiting(stream)), route) => drop(stream.send(route)),
            (Some(taken), route) => {
                meetings.insert(handle, taken);
                let error = Error::invalid(format!("host buffer {handle} is used twice"));
                route.into_iter().for_each(|route| self.controller.fail(route.op, error.clone()));
            }
            (None, route) => drop(meetings.insert(handle, Meeting::Called(route))),
        }
    }

    fn inbound(&mut self, session: SessionId) -> Option<&mut Inbound> {
        self.sessions.get_mut(&session).map(|session| &mut session.inbound)
    }

    fn send_whole(&mut self, route: &Route, bytes: &[u8]) {
        self.relayed_bytes += bytes.len() as u64;
        self.send(&route.workers, &route.chunk(bytes.len() as u64), bytes);
        self.sent(route.op);
    }

    fn sent(&mut self, op: OpId) {
        let Some(job) = self.uploads.0.get_mut(&op) else { return };
        job.unsent -= 1;
        if job.unsent == 0 {
            self.uploads.0.remove(&op);
            self.controller.fed(op);
        }
    }
}

impl Route {
    fn chunk(&self, total: u64) -> Command {
        Command::Chunk { op: self.op, part: self.part, total }
    }
}

/// Takes one host buffer of `size` bytes. Each chunk may lie in several places.
pub async fn store(
    hub: Arc<Hub>,
    session: SessionId,
    handle: Handle,
    size: u64,
    mut chunks: impl Stream<Item = Result<Vec<Bytes>>> + Unpin,
) -> Result<()> {
    let mut small = None;
    if size <= INLINE_BYTES as u64 {
        let mut pieces = Vec::new();
        let read = relay(size, &mut chunks, |chunk| {
            pieces.extend(chunk);
            std::future::ready(())
        })
        .await;
        small =
            Some(read.map(|()| {
                if pieces.len() == 1 { pieces.remove(0) } else { pieces.concat().into() }
            }));
    }
    let (sender, called) = oneshot::channel();
    {
        let mut state = hub.lock();
        let Some(inbound) = state.inbound(session) else { return Ok(()) };
        match (inbound.meetings.remove(&handle), &small) {
            (Some(Meeting::Called(route)), _) => drop(sender.send(route)),
            (Some(first), _) => {
                inbound.meetings.insert(handle, first);
                return Err(Error::invalid(format!("host buffer {handle} was sent twice")));
            }
            (None, Some(Ok(bytes))) if inbound.early_bytes < EARLY_BYTES => {
                inbound.early_bytes += bytes.len();
                inbound.meetings.insert(handle, Meeting::Arrived(Bytes::copy_from_slice(bytes)));
                return Ok(());
            }
            (None, _) => drop(inbound.meetings.insert(handle, Meeting::Waiting(sender))),
        }
    }
    let ended = |_| Error::new(Code::Cancelled, "the session has ended");
    let route = called.await.map_err(ended)?;
    let outcome = match (&route, small) {
        (None, Some(_)) => Ok(()),
        (None, None) => relay(size, &mut chunks, |_| std::future::ready(())).await,
        (Some(route), Some(bytes)) => bytes.map(|bytes| hub.lock().send_whole(route, &bytes)),
        (Some(route), None) => {
            let relayed = relay(size, &mut chunks, |chunk| forward(&hub, route, size, chunk)).await;
            relayed.map(|()| hub.lock().sent(route.op))
        }
    };
    // The array holds the error. Failing the call as well would end the whole session.
    if let (Some(route), Err(error)) = (route, outcome) {
        hub.lock().controller.fail(route.op, error);
    }
    Ok(())
}

/// Hands on each chunk, and fails unless they add up to `size`.
async fn relay<F: Future<Output = ()>>(
    size: u64,
    chunks: &mut (impl Stream<Item = Result<Vec<Bytes>>> + Unpin),
    mut take: impl FnMut(Vec<Bytes>) -> F,
) -> Result<()> {
    let mut seen = 0;
    while let Some(chunk) = chunks.try_next().await? {
        seen += bytes_in(&chunk);
        if seen > size {
            break;
        }
        if !chunk.is_empty() {
            take(chunk).await;
        }
    }
    match seen == size {
        true => Ok(()),
        false => Err(Error::invalid(format!("a host buffer of {size} bytes came with {seen}"))),
    }
}

fn bytes_in(chunk: &[Bytes]) -> u64 {
    chunk.iter().map(|piece| piece.len() as u64).sum()
}

/// Waits until each worker has the chunk on its way, or is lost.
async fn forward(hub: &Hub, route: &Route, total: u64, chunk: Vec<Bytes>) {
    hub.lock().relayed_bytes += bytes_in(&chunk);
    let pass = async |&worker: &WorkerId| {
        // For a single chunk, the wait for the reply would cost more.
        if total <= CHUNK_BYTES as u64 || !lend(hub, worker, route, total, &chunk).await {
            let send = |outbox: &Outbox| {
                let header = route.chunk(total);
                join_all(chunk.iter().map(|piece| outbox.send_bulk(&header, piece.clone())))
            };
            let sent = hub.lock().roster.outbox(worker).map(send);
            OptionFuture::from(sent).await;
        }
    };
    join_all(route.workers.iter().map(pass)).await;
}

/// Has a worker of this machine copy a chunk from where it is, which saves a copy and most of the
/// kernel's work. Returns false if it cannot.
async fn lend(hub: &Hub, worker: WorkerId, route: &Route, total: u64, chunk: &[Bytes]) -> bool {
    static ADMITTED: Once = Once::new();
    ADMITTED.call_once(|| byway_link::admit_readers(std::process::id()));
    let neighbour = {
        let seat = &hub.lock().roster.seats[worker.index()];
        seat.occupant.as_ref().filter(|occupant| occupant.is_neighbour).map(|_| seat.incarnation)
    };
    let Some((incarnation, seal)) = neighbour.and_then(|it| Some((it, Seal::lasting()?))) else {
        return false;
    };
    let pieces = chunk.iter().map(|piece| (piece.as_ptr().expose_provenance(), piece.len()));
    let loan = Loan { seal, op: route.op, part: route.part, total, pieces: pieces.collect() };
    let is_taken = hub.query(worker, Query::Borrow(Box::new(loan))).await.is_ok();
    if !is_taken && let Some(occupant) = hub.lock().roster.occupant(worker, incarnation) {
        occupant.is_neighbour = false;
    }
    is_taken
}
