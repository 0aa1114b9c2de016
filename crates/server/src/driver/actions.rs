//! Carries out the controller's actions.

use bytes::Bytes;
use byway_controller::{Action, Event, Feed, MembershipChange, Request, Response, WorkerSet};
use byway_ifrt::Response as Answer;
use byway_protocol::{Admission, Command, Error, Handle, OpId, Result, SessionId};
use byway_spans::Track;
use tokio::sync::oneshot;

use super::{Caller, Core, Waiter};
use crate::state::downloads::Offer;
use crate::state::uploads::{Meeting, Route};

impl Core {
    pub(super) fn carry_out(&mut self, action: Action) {
        if let Action::Send(_, Command::Launch(launch))
        | Action::Relay { command: Command::Launch(launch), .. } = &action
        {
            byway_spans::advance(launch.op.0, Track::Launch);
        }
        match action {
            Action::Send(workers, command) => self.links.send(&workers, &command, &[]),
            Action::Relay { command, teams, direct } => {
                self.links.relay(&teams, &command, self.controller.oldest_launch());
                self.links.send(&direct, &command, &[]);
            }
            Action::SendCode(id, program, deliveries) => {
                self.links.send_code(id, &program, &deliveries)
            }
            Action::Flush(workers) => self.links.flush(&workers),
            Action::Welcome(welcome) => {
                let outbox = self.links.outbox(welcome.worker).expect("it has just joined");
                outbox.send(&Ok::<_, Error>(Admission::Welcome(welcome)));
            }
            Action::Standby(id, interval) => {
                if let Some(Waiter::Join(link, _)) = self.waiters.get(&id) {
                    link.outbox.send(&Ok::<_, Error>(Admission::Standby(interval)));
                }
            }
            Action::Record(kind, line) => self.counters.record(kind, line),
            Action::Answer(worker, number, answer) => {
                let link = self.links.current(worker);
                link.into_iter()
                    .for_each(|l| l.outbox.send(&Command::Response(number, answer.clone())));
            }
            Action::Respond(id, result) => {
                let waiter = self.waiters.remove(&id).expect("a request gets one response");
                self.hand_to(waiter, result);
            }
            Action::Feed(session, op, parts, feed) => self.feed(session, op, parts, feed),
            Action::Forget(session, uploads, kept) => {
                if let Ok(own) = self.sessions.find(session) {
                    own.uploads.forget(&uploads);
                    own.deposits.forget(&kept);
                }
            }
            Action::RemoveFiles(location, names) => crate::snapshots::remove(location, names),
            // Ops are numbered from the other end.
            Action::Recovering(session, true) => {
                byway_spans::enter(!session.0, Track::Task, "recovery")
            }
            Action::Recovering(session, false) => byway_spans::leave(!session.0),
            Action::Preempt(session) => {
                let own = self.sessions.find(session);
                own.into_iter().for_each(|own| own.preemptions.send_modify(|count| *count += 1));
            }
            Action::Discard(session, host_buffers) => self.discard(session, host_buffers),
            Action::Callback(queue, message) => self.callbacks.post(queue, message),
            Action::Membership(change) => self.note(change),
            Action::Stalled(message) => {
                tracing::warn!("{}", crate::observe::printable(&message));
                self.stall_reported.notify_one();
            }
            Action::Warn(message) => tracing::warn!("{message}"),
        }
    }

    /// Takes host buffers only to throw them away, since a refusal would end the client's session.
    pub fn discard(&mut self, session: SessionId, host_buffers: Vec<Handle>) {
        host_buffers.into_iter().for_each(|handle| self.call_for(session, handle, None));
    }

    /// Sends a small host buffer to its workers.
    pub fn send_part(&mut self, route: &Route, bytes: &[u8]) {
        self.counters.relayed_bytes += bytes.len() as u64;
        self.links.send(&route.workers, &route.chunk(bytes.len() as u64), bytes);
        // A copy, since the bytes may be a small part of what the connection has read.
        route.keep(|| Ok(vec![vec![Bytes::copy_from_slice(bytes)]]));
        self.handle(Event::PartSent(route.op));
    }

    /// Drops an offer that the client has taken or no longer wants.
    pub fn forget_download(&mut self, session: SessionId, host_buffer: Handle) {
        let Ok(own) = self.sessions.find(session) else { return };
        let (offer, download) = own.offers.forget(host_buffer);
        offer.into_iter().for_each(|offer| offer.decline(&self.links));
        own.announce_offers();
        download.into_iter().for_each(|op| self.handle(Event::DownloadEnded(session, op)));
    }

    /// Has one shard of an array offered to the client package.
    pub fn download_directly(
        &mut self,
        session: SessionId,
        array: Handle,
        shard: u32,
    ) -> oneshot::Receiver<Result<Offer>> {
        let (lookup, offer) = oneshot::channel();
        let request = Request::Download { array, shard: Some(shard), strides: None };
        self.request(session, request, Waiter::Direct(session, lookup));
        offer
    }

    /// Has a large download offered again, after its worker was lost.
    pub fn download_again(
        &mut self,
        session: SessionId,
        op: OpId,
    ) -> oneshot::Receiver<Result<Offer>> {
        let (lookup, offer) = oneshot::channel();
        self.downloads.expect(op);
        self.request(session, Request::DownloadAgain(op), Waiter::Lookup(op, lookup));
        offer
    }

    fn feed(&mut self, session: SessionId, op: OpId, parts: Vec<(Handle, WorkerSet)>, feed: Feed) {
        for ((host_buffer, workers), part) in parts.into_iter().zip(0..) {
            let Ok(own) = self.sessions.find(session) else { return };
            let mut route = Route { op, part, workers, copy: None };
            match feed {
                Feed::Once => {}
                Feed::Keep(first) => route.copy = Some(own.uploads.expect_copy(first)),
                Feed::Again(first) => {
                    own.uploads.repeat(first, route);
                    continue;
                }
            }
            self.call_for(session, host_buffer, Some(route));
        }
    }

    fn call_for(&mut self, session: SessionId, handle: Handle, route: Option<Route>) {
        let Ok(session) = self.sessions.find(session) else { return };
        match session.uploads.call_for(handle, route) {
            Meeting::Pending => {}
            Meeting::Met(route, bytes) => self.send_part(&route, &bytes),
            Meeting::Clash(route) => {
                let error = Error::invalid(format!("host buffer {handle} is used twice"));
                route.keep(|| Err(error.clone()));
                self.handle(Event::UploadFailed(route.op, error));
            }
        }
    }

    fn hand_to(&mut self, waiter: Waiter, result: Result<Response>) {
        match (waiter, result) {
            (Waiter::Nobody, _) => {}
            (Waiter::Task(task), result) => drop(task.send(result)),
            (Waiter::Join(link, task), Ok(Response::Joined(worker))) => {
                self.links.add(worker, *link);
                let _ = task.send(worker);
            }
            (Waiter::Join(link, _), result) => link.refuse(result.expect_err("it was refused")),
            (Waiter::TracedLaunch(caller, name), result) => {
                if let Ok(Response::Started { op: Some(op), .. }) = result {
                    byway_spans::enter(op.0, Track::Queue, &name);
                    self.request(caller.session, Request::WaitForOp(op), Waiter::EndOfSpan(op));
                }
                self.answer(caller, result);
            }
            (Waiter::Status(caller), result) => {
                self.send_response(caller, result.map(|_| Answer::Done))
            }
            (Waiter::EndOfSpan(op), _) => byway_spans::leave(op.0),
            (Waiter::Download(caller, handle), Ok(Response::Downloading { op, is_imminent })) => {
                self.await_offer(caller, handle, op, is_imminent)
            }
            (Waiter::Direct(session, lookup), Ok(Response::Downloading { op, .. })) => {
                self.downloads.expect(op);
                self.request(session, Request::WaitForOp(op), Waiter::Lookup(op, lookup));
            }
            (Waiter::Direct(_, lookup), result) => {
                drop(lookup.send(Err(result.expect_err("it was refused"))))
            }
            (Waiter::Offer(caller, handle, op), result) => {
                match self.downloads.finish(op, result.map(drop), &self.links) {
                    Ok(offer) => self.offer(caller, handle, op, offer),
                    Err(error) => self.respond(caller, Err(error)),
                }
            }
            (Waiter::Lookup(op, lookup), result) => {
                let offer = self.downloads.finish(op, result.map(drop), &self.links);
                if let Err(Ok(unwanted)) = lookup.send(offer) {
                    unwanted.decline(&self.links);
                }
            }
            (Waiter::Client(caller) | Waiter::Download(caller, _), result) => {
                self.answer(caller, result)
            }
        }
    }

    fn answer(&mut self, caller: Caller, result: Result<Response>) {
        let answer = match &result {
            Ok(Response::Started { handles: Some(new), .. }) => {
                Ok(Answer::FirstRun(&new.results, new.status))
            }
            Ok(Response::Deleted(is_deleted)) => Ok(Answer::Deleted(*is_deleted)),
            Ok(_) => Ok(Answer::Done),
            Err(error) => Err(error.clone()),
        };
        self.respond(caller, answer);
    }

    /// If the offer is imminent the client is told at once, so that its lookup is set up meanwhile.
    /// A lookup holds one of its threads, and has no room for a long error, so no other is.
    fn await_offer(&mut self, caller: Caller, handle: Handle, op: OpId, is_imminent: bool) {
        self.downloads.expect(op);
        let waiter = if is_imminent {
            let (lookup, offer) = oneshot::channel();
            self.offer(caller, handle, op, Offer::Imminent(offer));
            Waiter::Lookup(op, lookup)
        } else {
            Waiter::Offer(caller, handle, op)
        };
        self.request(caller.session, Request::WaitForOp(op), waiter);
    }

    fn offer(&mut self, caller: Caller, handle: Handle, op: OpId, offer: Offer) {
        let Ok(own) = self.sessions.find(caller.session) else { return offer.decline(&self.links) };
        let displaced = own.offers.add(handle, caller.reply_to, op, offer);
        displaced.into_iter().for_each(|offer| offer.decline(&self.links));
        own.announce_offers();
    }

    fn note(&mut self, change: MembershipChange) {
        if let MembershipChange::Lost { worker, pid, cause, error, .. } = &change {
            self.links.remove(*worker, error);
            self.downloads.lose(*worker, error);
            self.counters.note_loss(error);
            self.logs.note_loss(*worker, *pid, cause);
        }
        if let MembershipChange::Released { worker, error, .. } = &change {
            self.counters.note_drain(*worker);
            self.links.release(*worker, error);
            self.downloads.lose(*worker, error);
        }
        if let MembershipChange::Renumbered(order) = &change {
            self.links.renumber(order);
        }
        self.membership.announce(change, &self.controller);
    }
}
