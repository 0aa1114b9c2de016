//! Takes each shared command once and in order, whichever way it comes first.

use std::convert::Infallible;
use std::sync::Arc;

use byway_protocol::{Command, OpId, Report, Result, Shared, decode};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use super::Outcome;
use crate::{Inbox, Outbox};

pub struct Member {
    controller: Outbox,
    /// The number of the last shared command. It is locked while one is carried out.
    newest: Mutex<Option<u64>>,
    advanced: Notify,
    /// The launches that came through a leader, with the way back to it.
    owed: Mutex<FxHashMap<OpId, Arc<Outbox>>>,
}

impl Member {
    pub fn new(controller: Outbox) -> Self {
        let (newest, advanced, owed) = Default::default();
        Self { controller, newest, advanced, owed }
    }

    /// Takes a command whose predecessors have all been taken. Returns whether it was new.
    pub fn take(&self, shared: &Shared, handle_command: impl FnOnce(Command)) -> Result<bool> {
        let mut newest = self.newest.lock();
        let is_new = Some(shared.number) > *newest;
        if is_new {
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
        self.controller.flush();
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
            Some(_) => self.controller.send_later(report),
            None => self.report_now(report, payload),
        }
        leader.send(&Outcome { op, micros });
    }

    /// A failure is urgent, since the op's other workers wait until the controller aborts them.
    fn report_now(&self, report: &Report, payload: &[u8]) {
        match report {
            Report::Failed(op, error) => {
                self.controller.send_urgent(&Report::Failed(*op, error.abridged()))
            }
            _ => self.controller.send_with(report, payload),
        }
    }

    async fn read(
        &self,
        mut inbox: Inbox,
        leader: &Arc<Outbox>,
        handle_command: &mut impl FnMut(Option<Command>),
    ) -> Result<Infallible> {
        loop {
            let shared: Shared = inbox.next().await?.message;
            // Its predecessor may still be on its way from the controller.
            loop {
                let advanced = self.advanced.notified();
                if *self.newest.lock() >= Some(shared.number.saturating_sub(1)) {
                    break;
                }
                handle_command(None);
                advanced.await;
            }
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
