//! Calls from the `byway` command and the client package, which never wait behind a session.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use byway_link::{Call, Code, Error, Inbox, Outbox, Result, decode, encode};

use crate::calibration::Calibration;
use crate::hub::Hub;
use crate::{logs, profile, script, status};

/// Serves one connection. The mailboxes, calibration and trace that it opened close with it.
pub async fn serve(hub: Arc<Hub>, mut inbox: Inbox, outbox: Outbox) {
    let mut mailboxes = Vec::new();
    let mut calibration = None;
    let mut trace = None;
    let mut lines = None;
    let mut next = inbox.next::<Call>().await;
    while let Ok(frame) = next {
        // Reading on shows when the caller hangs up on a call that waits.
        let mut following = std::pin::pin!(inbox.next());
        tokio::select! {
            biased;
            answer = answer(&hub, frame.message, &mut mailboxes, &mut calibration, &mut trace, &mut lines) => {
                outbox.send(&answer)
            }
            _ = &mut following => break,
        }
        next = following.await;
    }
    drop(calibration);
    drop(trace);
    let mut state = hub.lock();
    mailboxes.into_iter().for_each(|mailbox| state.mailboxes.close(mailbox));
}

/// Numbers in the bodies of the mailbox calls are 8 bytes, little-endian.
async fn answer(
    hub: &Arc<Hub>,
    Call { name, mut body }: Call,
    mailboxes: &mut Vec<u64>,
    calibration: &mut Option<Calibration>,
    trace: &mut Option<profile::Trace>,
    lines: &mut Option<logs::Reader>,
) -> Result<Bytes> {
    let mut number =
        || body.try_get_u64_le().map_err(|_| Error::invalid(format!("a short {name} call")));
    match name.as_str() {
        "status" => Ok(status::gather(hub).await.to_string().into()),
        "platform" => Ok(hub.cluster().await.platform.clone().into()),
        "calibration.open" => {
            *calibration = Some(Calibration::open(hub, body).await?);
            Ok(Bytes::new())
        }
        "calibration.read" => {
            calibration
                .as_ref()
                .ok_or_else(|| Error::invalid("no calibration is open"))?
                .read()
                .await
        }
        "safetensors.describe" => crate::plugins::persistence::describe(hub, body).await,
        "mailbox.open" => {
            let id = hub.lock().mailboxes.open();
            mailboxes.push(id);
            Ok(id.to_le_bytes().to_vec().into())
        }
        "mailbox.take" => {
            let letter = hub.lock().mailboxes.take(number()?);
            let (number, body) = letter.await?;
            hub.lock().relayed_bytes += body.len() as u64;
            Ok([&number.to_le_bytes()[..], &body].concat().into())
        }
        "mailbox.answer" => {
            let (id, number) = (number()?, number()?);
            let mut state = hub.lock();
            state.relayed_bytes += body.len() as u64;
            state.mailboxes.answer(id, number, body);
            Ok(Bytes::new())
        }
        "logs.write" => logs::write(hub, decode(&body)?),
        "logs.read" => logs::read(hub, decode(&body)?, lines).await,
        "logs.take" => {
            let reader = lines.as_ref().ok_or_else(|| Error::invalid("no log is followed"))?;
            Ok(encode(&reader.take().await.unwrap_or_default()))
        }
        _ if name.starts_with("session.") => script::answer(hub, &name, body, lines).await,
        _ if name.starts_with("profile.") => profile::answer(hub, &name, &body, trace).await,
        _ => Err(Error::new(Code::Unimplemented, format!("the controller has no call {name:?}"))),
    }
}
