//! One client's session: its requests take effect in the order of their arrival.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use byway_ifrt::{
    Cluster, FIRST_SERVER_HANDLE, Handle, ProgramSource, Request, Responder, Response, Ticket,
    proto,
};
use byway_link::{Error, Result, SessionId, WorkerId};
use rustc_hash::FxHashMap;
use tokio::sync::Notify;
use tokio::time::timeout;
use tonic::{Status, Streaming};

use crate::batches::{Batches, Gathering, is_streamed};
use crate::execute::{Executable, RunStatus};
use crate::hub::{Hub, State, secret};
use crate::replies::{Replies, Responses};
use crate::{compile, downloads, script, uploads};

/// A session whose client leaves this many responses unread is closed.
pub const UNREAD_RESPONSES: usize = 1 << 18;

/// A client that is held back may hold the GIL that its callbacks need, or a callback may have sent
/// a request itself. So while a callback has waited this long, a full session is read on, slowly,
/// until it has `MOST_OPS`. A client that paces itself is read at full speed until then.
pub const CALLBACK_PATIENCE: Duration = Duration::from_millis(50);
const MOST_OPS: usize = 1 << 17;

pub struct Session {
    pub peer: Option<SocketAddr>,
    pub opened: Instant,
    /// Wakes those that wait because the session was full.
    pub room: Arc<Notify>,
    pub gathering: Arc<Gathering>,
    pub executables: FxHashMap<Handle, Arc<Executable>>,
    pub statuses: FxHashMap<Handle, RunStatus>,
    pub inbound: uploads::Inbound,
    pub outbound: downloads::Outbound,
    /// The incarnation that made each piece of state on a worker.
    pub claims: FxHashMap<(WorkerId, u64), u64>,
    pub colocated: crate::plugins::ColocatedRuns,
    /// Where the callbacks of its programs go.
    pub mailbox: Option<u64>,
    pub script: script::Script,
    secret: u64,
    responder: Responder,
    replies: Replies,
    last_handle: u64,
}

impl Session {
    pub fn new_handle(&mut self) -> Handle {
        self.last_handle += 1;
        Handle(self.last_handle)
    }
}

/// Serves a session until its stream ends, then frees all that it held.
pub async fn serve(
    hub: Arc<Hub>,
    peer: Option<SocketAddr>,
    requests: Streaming<proto::IfrtRequest>,
    responses: Responses,
) {
    let cluster = tokio::select! {
        cluster = hub.cluster() => cluster,
        () = responses.closed() => return,
    };
    let room = Arc::new(Notify::new());
    let id = hub.lock().open_session(peer, room.clone(), responses.clone());
    let timer = hub.lock().session(id).replies.keep_time(|| hub.lock().session(id).replies.flush());
    let read = async {
        let mut batches = Batches::new(requests, hub.lock().session(id).gathering.clone());
        while let Some(batch) = batches.next().await? {
            {
                let mut state = hub.lock();
                for request in batch {
                    state.session(id).replies.may_hold = is_streamed(&request.1);
                    state.take_request(&hub, &cluster, id, request);
                }
                state.session(id).replies.may_hold = false;
            }
            if responses.capacity() == 0 {
                return Err(Status::resource_exhausted("the client does not read its responses"));
            }
            while hub.lock().must_pause(id) {
                if timeout(CALLBACK_PATIENCE, room.notified()).await.is_err() {
                    let mut state = hub.lock();
                    if state.may_wait_for_itself(id) && state.can_overfill(id) {
                        break;
                    }
                }
            }
        }
        Ok(())
    };
    let ended = tokio::select! {
        ended = read => ended,
        () = responses.closed() => Ok(()),
        () = timer => unreachable!("it goes on"),
    };
    hub.lock().close_session(id);
    if let Err(status) = ended {
        tracing::debug!("session {id} broke off: {}", status.message());
        let _ = responses.try_send(Err(status));
    }
}

impl State {
    /// Answers a request, unless its session has ended.
    pub fn respond(&mut self, session: SessionId, ticket: Ticket, result: Result<Response<'_>>) {
        if let Some(session) = self.sessions.get_mut(&session) {
            result.as_ref().err().into_iter().for_each(|e| session.script.effects.deliver(e));
            session.replies.push(session.responder.respond(ticket, result));
        }
    }

    /// Answers a request that has nothing to say but whether it succeeded.
    pub fn acknowledge(&mut self, session: SessionId, ticket: Ticket, result: Result<()>) {
        self.respond(session, ticket, result.map(|()| Response::Done));
    }

    /// The session of a request that is being taken.
    pub fn session(&mut self, id: SessionId) -> &mut Session {
        self.sessions.get_mut(&id).expect("only its own reader closes a session")
    }

    fn open_session(
        &mut self,
        peer: Option<SocketAddr>,
        room: Arc<Notify>,
        responses: Responses,
    ) -> SessionId {
        let (id, secret) = (self.controller.open_session(), secret());
        let session = Session {
            peer,
            opened: Instant::now(),
            room,
            gathering: Arc::default(),
            executables: FxHashMap::default(),
            statuses: FxHashMap::default(),
            inbound: uploads::Inbound::default(),
            outbound: downloads::Outbound::default(),
            claims: FxHashMap::default(),
            colocated: Default::default(),
            mailbox: None,
            script: Default::default(),
            secret,
            responder: Responder::default(),
            replies: Replies::new(responses),
            last_handle: FIRST_SERVER_HANDLE,
        };
        self.sessions.insert(id, session);
        self.secrets.insert(secret, id);
        id
    }

    pub fn may_wait_for_itself(&mut self, id: SessionId) -> bool {
        let mailboxes = [self.session(id).mailbox, self.session(id).script.mailbox];
        let is_called = |mailbox| self.mailboxes.longest_wait(mailbox) >= CALLBACK_PATIENCE;
        mailboxes.into_iter().flatten().any(is_called)
    }

    fn must_pause(&self, id: SessionId) -> bool {
        let is_paced = self.sessions[&id].script.pid.is_some();
        self.controller.is_full(id) && !(is_paced && self.can_overfill(id))
    }

    fn can_overfill(&self, id: SessionId) -> bool {
        self.controller.session_size(id).1 < MOST_OPS
    }

    fn close_session(&mut self, id: SessionId) {
        let Some(mut session) = self.sessions.remove(&id) else { return };
        session.replies.flush();
        self.secrets.remove(&session.secret);
        self.controller.close_session(id);
        session.executables.values().for_each(|executable| self.unload(executable));
        session.outbound.into_offers().for_each(|offer| self.decline(offer));
    }

    fn take_request(
        &mut self,
        hub: &Arc<Hub>,
        cluster: &Arc<Cluster>,
        id: SessionId,
        (ticket, request): (Ticket, Request),
    ) {
        let done = |result: Result<()>| result.map(|()| Response::Done);
        let result = match request {
            Request::Execute(execute) => return self.execute(hub, id, ticket, execute),
            Request::Destruct(handles) => {
                self.controller.destruct(id, &handles);
                Ok(Response::Done)
            }
            Request::Delete(handles) => {
                self.controller.delete(id, handles);
                Ok(Response::Done)
            }
            Request::Upload(uploads) => {
                let results: Vec<_> = uploads.into_iter().map(|one| self.upload(id, one)).collect();
                done(results.into_iter().collect())
            }
            Request::Download { array, host_buffer, strides } => {
                let Err(error) = self.download(id, ticket, array, host_buffer, strides) else {
                    return;
                };
                Err(error)
            }
            Request::Regroup { inputs, results, donate, how } => {
                let arrays = self.controller.arrays(id, &inputs);
                let arrays = arrays.and_then(|arrays| self.controller.regroup(id, &arrays, how));
                let bound = self.controller.bind(id, &results, arrays);
                if donate {
                    self.controller.delete(id, inputs);
                }
                done(bound)
            }
            Request::Wait(handles) => match self.controller.arrays(id, &handles) {
                Ok(arrays) => {
                    let wait = self.controller.wait_for_arrays(&arrays);
                    return self
                        .then(wait, move |state, result| state.acknowledge(id, ticket, result));
                }
                Err(error) => Err(error),
            },
            Request::Hash { arrays, with_sharding } => {
                let Err(error) = self.hash(id, ticket, &arrays, with_sharding) else { return };
                Err(error)
            }
            Request::IsDeleted(handle) => {
                self.controller.is_deleted(id, handle).map(Response::Deleted)
            }
            Request::FetchStatus(handle) => return self.fetch_status(id, ticket, handle),
            Request::Compile(source) => {
                // Any other program is ready at once, and may be a save's.
                let is_slow = matches!(source, ProgramSource::Xla { .. });
                let answer = compile::serve(hub.clone(), cluster.clone(), id, ticket, source);
                return match is_slow {
                    true => script::unless_cancelled(hub, self, (id, ticket), answer),
                    false => drop(tokio::spawn(answer)),
                };
            }
            Request::Metadata(handle) => match self.executable(id, handle) {
                Ok(found) => {
                    return self.respond(id, ticket, Ok(Response::Executable(handle, &found.info)));
                }
                Err(error) => Err(error),
            },
            Request::Inspect(handle) => match self.executable(id, handle) {
                Ok(found) => {
                    let answer = compile::inspect(hub.clone(), id, ticket, found);
                    return script::unless_cancelled(hub, self, (id, ticket), answer);
                }
                Err(error) => Err(error),
            },
            Request::Unload(handle) => {
                if let Some(executable) = self.session(id).executables.remove(&handle) {
                    self.unload(&executable);
                }
                Ok(Response::Done)
            }
            Request::Init => Ok(Response::Init(cluster, self.session(id).secret)),
            Request::Acknowledge => Ok(Response::Done),
            Request::DefaultLayout(dtype, rank) => Ok(Response::Layout(dtype, rank)),
            Request::DefaultAssignment { replicas, partitions } => {
                let (wanted, have) =
                    (replicas.saturating_mul(partitions), cluster.devices.len() as u64);
                match (1..=have).contains(&wanted) {
                    true => Ok(Response::Assignment(replicas as u32, partitions as u32)),
                    false => {
                        Err(Error::invalid(format!("cannot assign {wanted} of {have} devices")))
                    }
                }
            }
            Request::Fail { results, host_buffers, error, intended } => {
                host_buffers.into_iter().for_each(|handle| self.discard(id, handle));
                let failed = self.controller.bind(id, &results, Err(error));
                done(if intended { Ok(()) } else { failed })
            }
        };
        self.respond(id, ticket, result);
    }
}
