//! Reads one client's requests, and hands them to the controller in the order of their arrival.

use std::net::SocketAddr;
use std::sync::Arc;

use byway_controller::{Event, Request};
use byway_ifrt::{Cluster, Request as Asked, Response, proto};
use byway_protocol::{Error, SessionId};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tonic::{Status, Streaming};

use super::batching::{Batches, is_streamed};
use super::executables::Executables;
use super::{Service, hash, upload};
use crate::driver::{Caller, Core, Driver, Waiter};
use crate::state::responses::ResponseSender;

/// A session whose client leaves this many responses unread is closed.
pub const UNREAD_RESPONSES: usize = 1 << 18;

struct Session {
    driver: Driver,
    cluster: Arc<Cluster>,
    executables: Arc<Executables>,
    secret: u64,
}

/// Serves a session until its stream ends, then frees all that it held.
pub async fn serve(
    service: Service,
    peer: Option<SocketAddr>,
    requests: Streaming<proto::IfrtRequest>,
    responses: ResponseSender,
) {
    let driver = &service.driver.clone();
    let cluster = tokio::select! {
        cluster = driver.cluster() => cluster,
        () = responses.closed() => return,
    };
    let (repeats, mut repeated) = mpsc::unbounded_channel();
    let repeat_uploads = stream::poll_fn(|context| repeated.poll_recv(context))
        .for_each_concurrent(None, |(route, kept)| upload::repeat(driver, route, kept));
    let (id, secret, gathering, overflowed, timer) = driver.update(|core| {
        let id = core.sessions.open(peer, responses.clone(), repeats);
        core.handle(Event::OpenSession(id));
        let own = core.sessions.find(id).expect("it has just been opened");
        let flush =
            move || drop(driver.update(|c| c.sessions.find(id).map(|s| s.responses.flush())));
        let (overflowed, timer) = (own.responses.overflowed(), own.responses.keep_time(flush));
        (id, own.secret, own.gathering.clone(), overflowed, timer)
    });
    let executables = Arc::new(Executables::new(service, cluster.clone()));
    let session = Session { driver: driver.clone(), cluster, executables, secret };
    let ended = tokio::select! {
        ended = session.read(id, Batches::new(requests, gathering)) => ended,
        () = responses.closed() => Ok(()),
        () = overflowed => Err(Status::resource_exhausted("the client does not read its responses")),
        () = timer => unreachable!("it goes on"),
        () = repeat_uploads => unreachable!("the session has the sender"),
    };
    driver.update(|core| {
        core.sessions.close(id).into_iter().for_each(|own| own.offers.decline_all(&core.links));
        core.imports.end_session(id);
        core.logs.end_session(id);
        core.handle(Event::CloseSession(id));
    });
    drop(session);
    if let Err(status) = ended {
        tracing::debug!("session {id} broke off: {}", status.message());
        let _ = responses.send(Err(status)).await;
    }
}

impl Session {
    async fn read(
        &self,
        session: SessionId,
        mut batches: Batches<Streaming<proto::IfrtRequest>>,
    ) -> Result<(), Status> {
        while let Some(batch) = batches.next().await? {
            let must_pause = self.driver.update(|core| {
                for (reply_to, request) in batch {
                    let is_streamed = is_streamed(&request);
                    self.take(core, Caller { session, reply_to, is_streamed }, request);
                }
                core.controller().must_pause(session)
            });
            if must_pause {
                let _ = self.driver.request(session, Request::Read).await;
            }
        }
        Ok(())
    }

    fn take(&self, core: &mut Core, caller: Caller, asked: Asked) {
        let (session, executables) = (caller.session, &self.executables);
        let request = match asked {
            Asked::Execute(run) => return executables.execute(core, caller, run),
            Asked::Destruct(handles) => Request::Destruct(handles),
            Asked::Delete(handles) => Request::Delete(handles),
            Asked::Upload(uploads) => Request::Upload(uploads),
            Asked::Regroup { inputs, results, donate, how } => {
                Request::Regroup { inputs, results, donate, how }
            }
            Asked::Wait(handles) => Request::Wait(handles),
            Asked::IsDeleted(handle) => Request::IsDeleted(handle),
            Asked::FetchStatus(handle) => {
                return core.request(session, Request::FetchStatus(handle), Waiter::Status(caller));
            }
            Asked::Download { array, host_buffer, strides } => {
                let waiter = Waiter::Download(caller, host_buffer);
                return core.request(
                    session,
                    Request::Download { array, shard: None, strides },
                    waiter,
                );
            }
            Asked::Hash { arrays, with_sharding } => {
                return hash::start(&self.driver, core, caller, arrays, with_sharding);
            }
            Asked::Compile(source) => return executables.compile(core, caller, source),
            Asked::Metadata(handle) => return executables.describe(core, caller, handle),
            Asked::Inspect(handle) => return executables.inspect(core, caller, handle),
            Asked::Unload(handle) => {
                executables.forget(handle);
                Request::Unload(handle)
            }
            Asked::Fail { results, host_buffers, error, intended } => {
                core.discard(session, host_buffers);
                if intended {
                    core.request(session, Request::Fail(results, error), Waiter::Nobody);
                    return core.respond(caller, Ok(Response::Done));
                }
                Request::Fail(results, error)
            }
            Asked::Init => {
                return core.respond(caller, Ok(Response::Init(&self.cluster, self.secret)));
            }
            Asked::Acknowledge => return core.respond(caller, Ok(Response::Done)),
            Asked::DefaultLayout(dtype, rank) => {
                return core.respond(caller, Ok(Response::Layout(dtype, rank)));
            }
            Asked::DefaultAssignment { replicas, partitions } => {
                return core.respond(caller, self.assign(replicas, partitions));
            }
        };
        core.request(session, request, Waiter::Client(caller));
    }

    fn assign(&self, replicas: u64, partitions: u64) -> Result<Response<'_>, Error> {
        let (wanted, have) =
            (replicas.saturating_mul(partitions), self.cluster.devices.len() as u64);
        match (1..=have).contains(&wanted) {
            true => Ok(Response::Assignment(replicas as u32, partitions as u32)),
            false => Err(Error::invalid(format!("cannot assign {wanted} of {have} devices"))),
        }
    }
}
