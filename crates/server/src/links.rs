//! The connections to workers: their reports, their questions and their heartbeats.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use byway_link::{
    Address, Code, Command, Error, Frame, GREETING, Outbox, Query, Question, Registration, Report,
    Result, Stream, Welcome, WorkerId, decode,
};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::oneshot;
use tokio::time::{MissedTickBehavior, interval, timeout};

use crate::hub::{Hub, State};
use crate::reach::Reach;

/// A worker is lost after this many heartbeats without a sign of life. Counting beats rather than
/// time spares the workers when it is the controller that was suspended.
const SILENT_BEATS: u32 = 10;

/// The number of the query that serves as a heartbeat. Others are numbered from 1.
const HEARTBEAT: u64 = 0;

/// How long its supervisor or scribe gets to say why a worker's connection has closed.
const AUTOPSY: Duration = Duration::from_millis(300);

/// Who has asked a [`Question`].
pub struct Asker {
    outbox: Outbox,
    number: u64,
}

impl Asker {
    pub fn answer(self, answer: Result<Bytes>) {
        self.outbox.send(&Command::Answer(self.number, answer));
    }
}

/// Serves one worker until it is lost.
pub async fn serve(hub: Arc<Hub>, stream: Stream) {
    let Ok(via) = stream.local_address().map(|address| address.ip()) else { return };
    if !via.is_loopback() {
        let _ = stream.discard_on_close();
    }
    let (mut inbox, outbox) = stream.into_link();
    let Ok(Ok(frame)) = timeout(GREETING, inbox.next::<Registration>()).await else { return };
    let registration = frame.message;
    let reach = Reach { ip: registration.ip, is_settled: registration.is_advertised, via };
    await_vacancy(&hub, &registration).await;
    let (reading, mut dismissed) = oneshot::channel();
    let Registration { host, pid, .. } = registration.clone();
    let patience = hub.options.patience();
    let joined = hub.lock().join(registration, reach, patience, outbox.clone(), reading);
    let (worker, incarnation) = match joined {
        Ok(seat) => seat,
        Err(error) => {
            tracing::warn!("refused a worker on {host} (pid {pid}): {error}");
            outbox.send(&Err::<Welcome, _>(error));
            // Closing first could discard the reason.
            return drop(timeout(GREETING, inbox.next::<()>()).await);
        }
    };
    let read = async {
        let port = inbox.next().await?.message;
        if let Some(occupant) = hub.lock().roster.occupant(worker, incarnation) {
            occupant.port = port;
        }
        loop {
            let mut frame = inbox.next().await?;
            let mut state = hub.lock();
            while let Some(occupant) = state.roster.occupant(worker, incarnation) {
                occupant.silent_beats = 0;
                take(&hub, &mut state, (worker, incarnation), &outbox, frame);
                match inbox.has_frame().then(|| inbox.next().now_or_never()).flatten() {
                    Some(next) => frame = next?,
                    None => break,
                }
            }
        }
    };
    let error: Error = tokio::select! {
        _ = &mut dismissed => return,
        Err::<(), _>(error) = read => error,
    };
    let _ = timeout(AUTOPSY, dismissed).await;
    hub.lock().lose(worker, incarnation, &error.message);
}

/// A worker may be back before its predecessor has been missed, as after a machine's reboot. So
/// before it is found to be one too many, those in its way must answer or be lost.
async fn await_vacancy(hub: &Hub, new: &Registration) {
    let rivals = hub.lock().roster.in_the_way(new);
    let mut replies: FuturesUnordered<_> =
        rivals.into_iter().map(|worker| hub.query(worker, Query::Stats)).collect();
    while let Some(Ok(_)) = replies.next().await {}
}

fn take(
    hub: &Hub,
    state: &mut State,
    seat: (WorkerId, u64),
    outbox: &Outbox,
    frame: Frame<Report>,
) {
    let (worker, incarnation) = seat;
    state.tally.count(worker, &frame.message);
    match frame.message {
        Report::Done { op, micros } => {
            if let Some(replies) = state.replies.get_mut(&op) {
                replies.push((worker, frame.payload));
            }
            state.controller.done(worker, op, micros);
        }
        Report::Gathered { op, members, micros } => {
            let members = state.teams.members(worker, members);
            members.for_each(|member| state.controller.done(member, op, micros));
        }
        Report::Reaches { term, members } => {
            state.teams.reaches(&state.roster, worker, term, members)
        }
        Report::Failed(op, error) => state.controller.failed(worker, op, error),
        Report::Alive(probe) => state.controller.alive(worker, probe),
        Report::Offer(op, size) => state.offered(seat, op, size, frame.payload),
        Report::Lent(op, seal, address) => state.downloads.lent(op, *seal, address),
        Report::Chunk(op) => state.pulled(op, frame.payload),
        Report::Reply(number, reply) => {
            let Some(occupant) = state.roster.occupant(worker, incarnation) else { return };
            match (number, reply) {
                (HEARTBEAT, Ok(stats)) => occupant.stats = decode(&stats).unwrap_or_default(),
                (_, reply) => occupant.replied(number, reply),
            }
        }
        Report::Ask(number, question) => {
            answer(state, seat, Asker { outbox: outbox.clone(), number }, question)
        }
        Report::Ready(Err(error)) => {
            state.lose(worker, incarnation, &format!("it could not start: {error}"));
        }
        Report::Ready(Ok(info)) => {
            state.ready(worker, info);
            if hub.cluster.borrow().is_none()
                && let Some(cluster) = state.roster.describe(state.controller.topology())
            {
                hub.cluster.send_replace(Some(Arc::new(cluster)));
            }
        }
    }
}

fn answer(
    state: &mut State,
    (worker, incarnation): (WorkerId, u64),
    asker: Asker,
    question: Question,
) {
    match question {
        Question::Put(epoch, key, value) => {
            state.store.put(epoch, key, value);
            asker.answer(Ok(Bytes::new()));
        }
        Question::Get(epoch, key) => state.store.get(epoch, key, asker),
        Question::Locate(peer) => {
            let address = state.roster.outbox(peer).and(state.roster.address(peer));
            let address = address.map(|address| Address::from(address).to_string());
            asker.answer(address.map(Bytes::from).ok_or_else(|| state.roster.absence(peer)));
        }
        Question::Claim(session, key) => {
            let claims = state.sessions.get_mut(&session).map(|session| &mut session.claims);
            let maker = claims.map(|claims| *claims.entry((worker, key)).or_insert(incarnation));
            let lost = Error::new(
                Code::DataLoss,
                format!("its state was lost with an earlier worker {worker}"),
            );
            asker.answer(if maker.is_none_or(|maker| maker == incarnation) {
                Ok(Bytes::new())
            } else {
                Err(lost)
            });
        }
        Question::Print(session, lines) => {
            state.print(worker, session, &lines);
            asker.answer(Ok(Bytes::new()));
        }
        Question::Imports => asker.answer(Ok(state.wanted_imports())),
        Question::Callback { mailbox, body } => {
            state.mailboxes.deliver(mailbox, body, worker, asker)
        }
    }
}

/// Sends heartbeats, and declares silent workers lost.
pub async fn keep_time(hub: Arc<Hub>) {
    let limit = hub.options.heartbeat_timeout;
    let mut beats = interval(limit / SILENT_BEATS);
    beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        beats.tick().await;
        byway_link::release_unused_buffers();
        let mut state = hub.lock();
        let up: Vec<WorkerId> = state.roster.up().collect();
        for &worker in &up {
            let seat = &mut state.roster.seats[worker.index()];
            let (incarnation, occupant) =
                (seat.incarnation, seat.occupant.as_mut().expect("it is up"));
            occupant.silent_beats += 1;
            if occupant.silent_beats > SILENT_BEATS {
                let cause = format!("it has not answered for {} s", limit.as_secs_f32());
                state.lose(worker, incarnation, &cause);
            }
        }
        state.send(&up, &Command::Query(HEARTBEAT, Query::Stats), &[]);
        state.review_stalls(&hub.options);
        let oldest = state.controller.oldest_epoch();
        state.store.expire(oldest);
    }
}
