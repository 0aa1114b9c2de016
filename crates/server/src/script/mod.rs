//! What the client package does for its script beside the session: the calls `session.*`.
//!
//! Each body begins with the session's secret, which the client knows as `byway_session`.

mod dump;
mod effects;
mod imports;
mod interrupt;
mod pacing;
mod roster;

use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use byway_link::{Code, ERRANDS, Errand, Error, Query, Result, SessionId, WorkerId, encode};
use serde_json::json;
use tokio::sync::oneshot;
use tokio::time::timeout;

pub use effects::Effect;
pub use imports::Imports;
pub use interrupt::{Fence, Interrupts, unless_cancelled};

use self::effects::Selection;
use crate::hub::{Hub, State};
use crate::logs::{self, Feed, Reader};
use crate::session::Session;

/// A session's share of all this.
#[derive(Default)]
pub struct Script {
    /// The client's process, if it has the package. Such a client paces itself.
    pub pid: Option<u64>,
    pub interrupts: Interrupts,
    pub effects: effects::Effects,
    /// Its logging levels, which go with each colocated call.
    pub logging: Bytes,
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
    let mut number = || body.try_get_u64_le().map_err(short);
    match name {
        "session.attach" => hub.lock().script(id)?.pid = Some(number()?),
        "session.grant" => {
            return Ok(pacing::grant(hub, id, number()?).await?.to_le_bytes().to_vec().into());
        }
        "session.finish" => {
            let (millis, stream) = (number()?, number().ok());
            let selection = Selection { mark: hub.lock().script(id)?.effects.mark(), stream };
            wait_at_most(millis, effects::finish(hub, id, selection)).await?;
            let mut state = hub.lock();
            let effects = &mut state.script(id)?.effects;
            let unfinished = effects.unfinished(selection).count();
            return Ok(json!([unfinished, effects.take_errors(stream)]).to_string().into());
        }
        "session.logging" => hub.lock().script(id)?.logging = body,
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
        "session.mailbox" => hub.lock().script(id)?.mailbox = Some(number()?),
        "session.cancel" => interrupt::cancel_compiles(hub, id)?,
        "session.mark" => interrupt::mark(&mut hub.lock(), id)?,
        "session.settle" => {
            wait_at_most(number()?, interrupt::settle(hub, id)).await?;
            return Ok(json!(interrupt::backlog(&mut hub.lock(), id)?).to_string().into());
        }
        "session.interrupt" => interrupt::interrupt(&mut hub.lock(), id)?,
        "session.import" => imports::add(hub, id, body).await?,
        "session.environment" => return errand(hub, any_worker(hub)?, Errand::Environment).await,
        "session.roster" => return roster::news(hub, id, number().ok()).await,
        "session.dump" => return dump::dump(hub, body).await,
        _ => return Err(Error::new(Code::Unimplemented, format!("there is no call {name:?}"))),
    }
    Ok(Bytes::new())
}

impl State {
    fn open(&mut self, id: SessionId) -> Result<&mut Session> {
        self.sessions.get_mut(&id).ok_or_else(ended)
    }

    fn script(&mut self, id: SessionId) -> Result<&mut Script> {
        Ok(&mut self.open(id)?.script)
    }
}

/// Running out of time is no error.
async fn wait_at_most(millis: u64, wait: impl Future<Output = Result<()>>) -> Result<()> {
    timeout(Duration::from_millis(millis), wait).await.unwrap_or(Ok(()))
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
