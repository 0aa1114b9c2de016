//! Reads a worker's connection, from its registration until it is lost.

use std::time::Duration;

use byway_controller::{Event, Incarnation};
use byway_protocol::{Error, Registration, Result, Welcome};
use byway_transport::{Frame, HANDSHAKE_TIMEOUT, Inbox, Stream};
use futures_util::FutureExt;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::driver::{Driver, Waiter};
use crate::state::links::Link;

/// How long its supervisor or log forwarder gets to say why a worker's connection has closed.
const CAUSE_TIMEOUT: Duration = Duration::from_millis(300);

pub async fn serve(driver: &Driver, stream: Stream) {
    let Ok(local_ip) = stream.local_address().map(|address| address.ip()) else { return };
    if !local_ip.is_loopback() {
        let _ = stream.discard_on_close();
    }
    let (mut inbox, outbox) = stream.into_control_link();
    let Ok(Ok(frame)) = timeout(HANDSHAKE_TIMEOUT, inbox.next()).await else { return };
    let registration: Box<Registration> = frame.message;
    let (host, pid) = (registration.host.clone(), registration.pid);
    let ((reader, mut dismissed), (sender, joined)) = (oneshot::channel(), oneshot::channel());
    let is_same_host = local_ip.is_loopback() || local_ip == registration.ip;
    let link = Box::new(Link::new(outbox.clone(), pid, is_same_host, reader));
    driver.update(|core| {
        let id = core.expect(Waiter::Join(link, sender));
        core.handle(Event::Join { id, registration, local_ip });
    });
    let worker = match joined.await.expect("every request gets a response") {
        Ok(worker) => worker,
        Err(error) => {
            tracing::warn!("refused a worker on {host} (pid {pid}): {error}");
            outbox.send(&Err::<Welcome, Error>(error));
            // Closing first could discard the reason.
            return drop(timeout(HANDSHAKE_TIMEOUT, inbox.next::<()>()).await);
        }
    };
    let error = tokio::select! {
        released = &mut dismissed => {
            // Closing first could discard the last command.
            if released.is_ok() {
                tokio::time::sleep(HANDSHAKE_TIMEOUT).await;
            }
            return;
        }
        Err(error) = read_reports(driver, worker, &mut inbox) => error,
    };
    let _ = timeout(CAUSE_TIMEOUT, dismissed).await;
    driver.update(|core| {
        core.handle(Event::Disconnected(core.links.renumbered(worker), error.to_string()))
    });
}

/// Hands over all reports that have arrived as one batch.
async fn read_reports(driver: &Driver, worker: Incarnation, inbox: &mut Inbox) -> Result<()> {
    loop {
        let mut next = Some(inbox.next().await?);
        driver.update(|core| {
            let worker = core.links.renumbered(worker);
            while let Some(Frame { message, payload }) = next.take()
                && core.take_report(worker, message, payload)
                && inbox.has_frame()
            {
                next = inbox.next().now_or_never().transpose()?;
            }
            Ok::<_, Error>(())
        })?;
    }
}
