//! What the client package does for its script beside the session: the calls `session.*`.
//!
//! Each body begins with the session's secret, which the client knows as `byway_session`.

mod dump;
mod imports;
mod interrupt;
mod roster;

use std::sync::Arc;

use bytes::{Buf, Bytes};
use byway_link::{Code, ERRANDS, Errand, Error, Query, Result, SessionId, WorkerId, encode};
use tokio::sync::oneshot;
use tokio::time::timeout;

pub use imports::Imports;
pub use interrupt::{Fence, Interrupts, unless_cancelled};

use crate::hub::{Hub, State};
use crate::logs::{self, Feed, Reader};

/// A session's share of all this.
#[derive(Default)]
pub struct Script {
    pub interrupts: Interrupts,
    /// What the workers print for it.
    pub output: Option<Feed>,
    /// Where the workers ask for its modules.
    pub mailbox: Option<u64>,
    imports: Vec<Bytes>,
    roster_readers: Vec<oneshot::Sender<()>>,
}

/// `output` is the connection's end of the session's output.
pub async fn answer(
    hub: &Arc<Hub>,
    name: &str,
    mut body: Bytes,
    output: &mut Option<Reader>,
) -> Result<Bytes> {
    let short = |_| Error::invalid(format!("a short {name} call"));
    let secret = body.try_get_u64_le().map_err(short)?;
    if let ("session.output", Some(reader)) = (name, &output) {
        return Ok(logs::labelled(&reader.take().await.ok_or_else(ended)?).into());
    }
    let id = hub.lock().secrets.get(&secret).copied().ok_or_else(ended)?;
    match name {
        "session.follow" => {
            let feed = Feed::default();
            *output = Some(feed.reader());
            hub.lock().script(id)?.output = Some(feed);
        }
        "session.drain" => {
            let drained = hub.lock().script(id)?.output.as_ref().map(Feed::drained);
            if let Some(drained) = drained {
                let _ = timeout(logs::PATIENCE, drained).await;
            }
        }
        "session.mailbox" => {
            hub.lock().script(id)?.mailbox = Some(body.try_get_u64_le().map_err(short)?);
        }
        "session.hurry" => interrupt::hurry(hub, id)?,
        "session.cancel" => interrupt::cancel_compiles(hub, id)?,
        "session.interrupt" => return interrupt::interrupt(hub, id).await,
        "session.import" => imports::add(hub, id, body).await?,
        "session.environment" => return errand(hub, any_worker(hub)?, Errand::Environment).await,
        "session.roster" => return roster::news(hub, id, body.try_get_u64_le().ok()).await,
        "session.dump" => return dump::dump(hub, body).await,
        _ => return Err(Error::new(Code::Unimplemented, format!("there is no call {name:?}"))),
    }
    Ok(Bytes::new())
}

impl State {
    fn script(&mut self, id: SessionId) -> Result<&mut Script> {
        self.sessions.get_mut(&id).map(|session| &mut session.script).ok_or_else(ended)
    }
}

fn any_worker(hub: &Hub) -> Result<WorkerId> {
    let roster = &hub.lock().roster;
    roster.up().next().ok_or_else(|| roster.absence(WorkerId(0)))
}

fn errand(
    hub: &Hub,
    worker: WorkerId,
    errand: Errand,
) -> impl Future<Output = Result<Bytes>> + use<> {
    hub.query(worker, Query::Feature(ERRANDS.into(), encode(&errand)))
}

fn ended() -> Error {
    Error::new(Code::Cancelled, "the session has ended")
}
