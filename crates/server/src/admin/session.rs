//! What the client package asks for its script, beside the JAX session.

use bytes::Bytes;
use byway_controller::{Request, Response};
use byway_protocol::{
    COLOCATED, ColocatedRequest, Error, HOST, HostRequest, Result, SessionId, SessionRequest,
    encode,
};
use byway_transport::Outbox;

use super::{direct, dump, imports};
use crate::driver::Driver;
use crate::logs::Reader;
use crate::state::sessions::{Session, ended};

/// `lines` is what the connection follows.
pub async fn answer(
    driver: &Driver,
    id: SessionId,
    request: SessionRequest,
    lines: &mut Option<Reader>,
    outbox: &Outbox,
) -> Result<Bytes> {
    let forward = async |request| driver.request(id, request).await.map(encode_response);
    match request {
        SessionRequest::Attach(pid) => {
            with_session(driver, id, |session| session.pid = Some(pid))?;
            return forward(Request::Paced).await;
        }
        SessionRequest::Grant(stream) => {
            // The launches that the thread made before it asked must be counted.
            with_session(driver, id, |session| session.gathering.clone())?.end().await;
            return forward(Request::Grant(stream)).await;
        }
        SessionRequest::Finish { timeout, stream } => {
            return forward(Request::Finish { timeout, stream }).await;
        }
        SessionRequest::ServeModules(queue) => return forward(Request::ServeModules(queue)).await,
        SessionRequest::DisableRecovery => return forward(Request::DisableRecovery).await,
        SessionRequest::Mark => return forward(Request::Mark).await,
        SessionRequest::Settle(timeout) => return forward(Request::Settle(timeout)).await,
        SessionRequest::Download { ticket, shards } => {
            direct::download(driver.clone(), id, ticket, shards, outbox.clone()).await?
        }
        SessionRequest::Upload { .. } => unreachable!("it needs the connection to itself"),
        SessionRequest::Interrupt => interrupt(driver, id)?,
        SessionRequest::CancelCompiles => {
            with_session(driver, id, |session| session.cancel_compiles.notify_waiters())?
        }
        SessionRequest::SetLogging(levels) => with_session(driver, id, |own| own.logging = levels)?,
        SessionRequest::FollowOutput => *lines = Some(driver.update(|c| c.logs.follow_session(id))),
        SessionRequest::DrainOutput => driver.read(|core| core.logs.flush_session(id)).await,
        SessionRequest::Import(request) => {
            driver.despite_losses(|| imports::add(driver, id, request.clone())).await?
        }
        SessionRequest::WasShown(text) => {
            return Ok(encode(&driver.read(|core| core.controller().was_shown(id, &text))));
        }
        SessionRequest::Environment => {
            let request = encode(&HostRequest::Environment);
            let ask =
                async || driver.ask_feature(driver.any_worker()?, HOST, request.clone()).await;
            return Ok(encode(&driver.despite_losses(ask).await?));
        }
        SessionRequest::Membership(known) => {
            return Ok(encode(&membership(driver, id, known).await?));
        }
        SessionRequest::Preemptions(known) => {
            let mut count = with_session(driver, id, |session| session.preemptions.subscribe())?;
            return Ok(encode(
                &*count.wait_for(|&count| count > known).await.map_err(|_| ended())?,
            ));
        }
        SessionRequest::Dump { module, options, flags } => {
            let dump = || dump::dump(driver, module.clone(), &options, flags.clone());
            return Ok(encode(&driver.despite_losses(dump).await?));
        }
    }
    Ok(Bytes::new())
}

fn encode_response(response: Response) -> Bytes {
    match response {
        Response::Count(count) => encode(&count),
        Response::Finished { unfinished, errors } => encode(&(unfinished, errors)),
        _ => Bytes::new(),
    }
}

fn with_session<T>(
    driver: &Driver,
    id: SessionId,
    act: impl FnOnce(&mut Session) -> T,
) -> Result<T> {
    driver.update(|core| core.sessions.find(id).map(act))
}

/// Drops the session's queued work, and ends its colocated calls.
fn interrupt(driver: &Driver, id: SessionId) -> Result<()> {
    driver.request_now(id, Request::Interrupt(Error::interrupted()))?;
    let count = with_session(driver, id, |session| {
        session.interrupts += 1;
        session.interrupts
    })?;
    let body = encode(&ColocatedRequest::Interrupt(id, count));
    for worker in driver.up_workers() {
        drop(driver.ask_feature(worker, COLOCATED, body.clone()));
    }
    Ok(())
}

/// How often a worker has come or gone, and whether all are up. Waits while the count is `known`.
async fn membership(driver: &Driver, id: SessionId, known: Option<u64>) -> Result<(u64, bool)> {
    let closed = with_session(driver, id, |session| session.closed())?;
    let mut summary = driver.read(|core| core.membership.summary());
    tokio::select! {
        news = summary.wait_for(|(count, _)| Some(*count) != known) => news.map(|news| *news).map_err(|_| ended()),
        () = closed => Err(ended()),
    }
}
