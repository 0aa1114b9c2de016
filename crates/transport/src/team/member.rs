//! Takes each shared command once and in order, whichever way it comes first.

use std::convert::Infallible;
use std::sync::Arc;

use byway_protocol::{CodeChunk, Command, OpId, Report, Result, Shared, decode};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use super::{Outcome, Relayed};
use crate::{Frame, Inbox, Outbox};

/// The most reports that are held back.
const MOST_HELD: usize = 1024;

pub struct Member {
    controller: Outbox,
    /// The number of the last shared command. It is locked while one is carried out.
    newest: Mutex<Option<u64>>,
    advanced: Notify,
    /// The launches that came through a leader, with the way back to it.
    owed: Mutex<FxHashMap<OpId, Arc<Outbox>>>,
    /// The launches that it has reported to a leader, with their times. Most are never reported
    /// again, since a later command shows that the controller has heard of them.
    held: Mutex<Vec<(OpId, u32)>>,
}

impl Member {
    pub fn new(controller: Outbox) -> Self {
        let (newest, advanced, owed, held) = Default::default();
        Self { controller, newest, advanced, owed, held }
    }

    /// Takes a command whose predecessors have all been taken. Returns whether it was new.
    pub fn take(&self, shared: &Shared, handle_command: impl FnOnce(Command)) -> Result<bool> {
        let mut newest = self.newest.lock();
        let is_new = Some(shared.number) > *newest;
        if is_new {
            self.held.lock().retain(|&(op, _)| op >= shared.oldest);
            handle_command(decode(&shared.body)?);
            *newest = Some(shared.number);
            self.advanced.notify_waiters();
        }
        Ok(is_new)
    }

    pub async fn follow(
        &self,
        inbox: Inbox,
        leader: Outbox,
        mut handle_command: impl FnMut(Option<Command>),
    ) {
        let leader = Arc::new(leader);
        let Err(error) = self.read(inbox, &leader, &mut handle_command).await;
        tracing::debug!("the link from the team's leader has ended: {error}");
        handle_command(None);
        leader.abort();
        self.owed.lock().retain(|_, to| !Arc::ptr_eq(to, &leader));
        self.release_reports();
        self.controller.flush();
    }

    /// Has the reports that are held back go out with whatever the controller is sent next.
    pub fn release_reports(&self) {
        for (op, micros) in self.held.lock().drain(..) {
            self.controller.send_later(&Report::Done { op, micros });
        }
    }

    fn hold_report(&self, op: OpId, micros: u32) {
        if self.held.lock().len() >= MOST_HELD {
            self.release_reports();
        }
        self.held.lock().push((op, micros));
    }

    pub fn answer(&self, op: OpId, report: &Report, payload: &[u8]) {
        // Held to the end, so that the flush for a broken link cannot come too early.
        let mut owed = self.owed.lock();
        let Some(leader) = owed.remove(&op) else {
            return self.report_now(report, payload);
        };
        let micros = match *report {
            Report::Done { micros, .. } if payload.is_empty() => Some(micros),
            _ => None,
        };
        match micros {
            Some(micros) => self.hold_report(op, micros),
            None => self.report_now(report, payload),
        }
        leader.send(&Outcome { op, micros });
    }

    /// A failure is urgent, since the op's other workers wait until the controller aborts them.
    fn report_now(&self, report: &Report, payload: &[u8]) {
        self.release_reports();
        match report {
            Report::Failed(op, error) => {
                self.controller.send_urgent(&Report::Failed(*op, error.abridged()))
            }
            _ => self.controller.send_with(report, payload),
        }
    }

    /// Waits until this shared command has been taken. It may be on its way from the controller.
    async fn reach(&self, number: u64, handle_command: &mut impl FnMut(Option<Command>)) {
        loop {
            let advanced = self.advanced.notified();
            if *self.newest.lock() >= Some(number) {
                return;
            }
            handle_command(None);
            advanced.await;
        }
    }

    async fn read(
        &self,
        mut inbox: Inbox,
        leader: &Arc<Outbox>,
        handle_command: &mut impl FnMut(Option<Command>),
    ) -> Result<Infallible> {
        loop {
            let Frame { message, payload } = inbox.next().await?;
            let shared = match message {
                Relayed::Shared(shared) => shared,
                Relayed::Code(chunk) => {
                    self.reach(chunk.after, handle_command).await;
                    handle_command(Some(Command::Code(CodeChunk { bytes: payload, ..chunk })));
                    handle_command(None);
                    // A large program must not keep this thread from its heartbeats.
                    tokio::task::yield_now().await;
                    continue;
                }
            };
            self.reach(shared.number.saturating_sub(1), handle_command).await;
            let is_new = self.take(&shared, |command| {
                self.owed.lock().extend(shared.launch.map(|op| (op, leader.clone())));
                handle_command(Some(command));
            })?;
            if let Some(op) = shared.launch.filter(|_| !is_new) {
                leader.send(&Outcome { op, micros: None });
            }
            if !inbox.has_frame() {
                handle_command(None);
            }
        }
    }
}
