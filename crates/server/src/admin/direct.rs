//! Uploads and downloads whose bytes travel on the client package's own connection.
//!
//! Each runs as a task of its own, which sees to the end of its ops also if the client hangs up.

use bytes::Bytes;
use byway_controller::Event;
use byway_protocol::{Error, INLINE_BYTES, Result, SessionId, Ticket};
use byway_transport::{Frame, Inbox, Outbox};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::client::{download, upload};
use crate::driver::Driver;
use crate::state::downloads::Offer;
use crate::state::sessions::ended;

/// A response that has no value.
const PROCEED: Result<Bytes> = Ok(Bytes::new());

/// Sends these shards of the ticket's array one after the other.
pub async fn download(
    driver: Driver,
    session: SessionId,
    ticket: Ticket,
    shards: Vec<u32>,
    outbox: Outbox,
) -> Result<()> {
    let array =
        driver.update(|core| Ok::<_, Error>(core.sessions.find(session)?.tickets.redeem(ticket)));
    let array = array?.await.map_err(|_| ended())?;
    let offers: Vec<_> = driver.update(|core| {
        shards.into_iter().map(|shard| core.download_directly(session, array, shard)).collect()
    });
    let send_all = async move {
        let mut outcome = Ok(());
        for offer in offers {
            let offer = match offer.await.unwrap_or_else(|_| Err(ended())) {
                Ok(offer) => offer,
                Err(error) => {
                    outcome = outcome.and(Err(error));
                    continue;
                }
            };
            let held = if let Offer::Held(held) = &offer { Some(held.first) } else { None };
            match outcome {
                Ok(()) => outcome = send(&driver, session, offer, &outbox).await,
                Err(_) => driver.read(|core| offer.decline(&core.links)),
            }
            held.into_iter().for_each(|op| driver.handle(Event::DownloadEnded(session, op)));
        }
        outcome
    };
    tokio::spawn(send_all).await.map_err(|_| ended())?
}

async fn send(driver: &Driver, session: SessionId, offer: Offer, outbox: &Outbox) -> Result<()> {
    let mut chunks = download::read(driver.clone(), session, offer, None).await?;
    while let Some(chunk) = chunks.try_next().await? {
        match chunk.len() {
            0 => {}
            1..=INLINE_BYTES => outbox.send_with(&PROCEED, &chunk),
            _ => outbox.send_bulk(&PROCEED, chunk).await?,
        }
    }
    Ok(())
}

/// Takes `parts` host buffers of `size` bytes each, whose chunks may alternate.
pub async fn upload(
    driver: &Driver,
    session: SessionId,
    (ticket, parts, size): (Ticket, u32, u64),
    inbox: &mut Inbox,
    outbox: &Outbox,
) -> Result<()> {
    let start = |part| {
        let (sender, chunks) = mpsc::channel(1);
        let chunks = ReceiverStream::new(chunks).map(|chunk| Ok(vec![chunk]));
        (sender, upload::store(driver.clone(), session, ticket.host_buffer(part), size, chunks))
    };
    let (senders, stores): (Vec<_>, Vec<_>) = (0..parts).map(start).unzip();
    let stored = tokio::spawn(try_join_all(stores));
    outbox.send(&PROCEED);
    while let Frame { message: Some(part), payload } = inbox.next::<Option<usize>>().await? {
        let unknown = || Error::invalid(format!("the upload has no part {part}"));
        // A store that has ended says why.
        let _ = senders.get(part).ok_or_else(unknown)?.send(payload).await;
    }
    drop(senders);
    stored.await.map_err(|_| ended())?.map(drop)
}
