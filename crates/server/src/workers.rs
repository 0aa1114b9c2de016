//! Reads a worker's connection, from its registration until it is lost.

use std::time::Duration;

use byway_controller::{Event, Incarnation, RequestId};
use byway_protocol::{Error, Registration, Result};
use byway_transport::{Frame, HANDSHAKE_TIMEOUT, Inbox, Stream};
use futures_util::FutureExt;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::driver::{Core, Driver, Waiter};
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
    let ((reader, mut dismissed), (sender, joined)) = (oneshot::channel(), oneshot::channel());
    let is_same_host = local_ip.is_loopback() || local_ip == registration.ip;
    let link = Box::new(Link::new(outbox.clone(), registration.pid, is_same_host, reader));
    let id = driver.update(|core| {
        let id = core.expect(Waiter::Join(link, sender));
        core.handle(Event::Join { id, registration, local_ip });
        id
    });
    let mut sender = Sender { id, joined, worker: None };
    let error = tokio::select! {
        gently = &mut dismissed => {
            // Closing first could discard the last message.
            if gently.is_ok() {
                sleep(HANDSHAKE_TIMEOUT).await;
            }
            return;
        }
        Err(error) = read_reports(driver, &mut sender, &mut inbox) => error,
    };
    // This leaves a process alone that has a slot by now.
    driver.handle(Event::SpareLeft(id));
    let _ = timeout(CAUSE_TIMEOUT, dismissed).await;
    driver.update(|core| {
        let worker = sender.worker(core);
        worker.into_iter().for_each(|it| core.handle(Event::Disconnected(it, error.to_string())));
    });
}

/// The process at the other end, which is a spare until it has joined.
struct Sender {
    id: RequestId,
    joined: oneshot::Receiver<Incarnation>,
    worker: Option<Incarnation>,
}

impl Sender {
    fn worker(&mut self, core: &Core) -> Option<Incarnation> {
        self.worker = self.worker.or_else(|| self.joined.try_recv().ok());
        self.worker.map(|worker| core.links.renumbered(worker))
    }
}

/// Hands over all reports that have arrived as one batch.
async fn read_reports(driver: &Driver, sender: &mut Sender, inbox: &mut Inbox) -> Result<()> {
    loop {
        let mut next = Some(inbox.next().await?);
        driver.update(|core| {
            let Some(worker) = sender.worker(core) else {
                core.handle(Event::SpareHeard(sender.id));
                return Ok(());
            };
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
