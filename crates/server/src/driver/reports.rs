//! Sorts a worker's reports into those that carry bytes and those that the controller decides on.

use bytes::Bytes;
use byway_controller::{Event, Incarnation};
use byway_protocol::{ControllerRequest, Report};

use super::Core;
use crate::state::links::Asker;

impl Core {
    /// Returns false if that process is no longer a worker.
    pub fn take_report(&mut self, from: Incarnation, report: Report, payload: Bytes) -> bool {
        let Some(link) = self.links.current(from) else { return false };
        let (worker, asker) = (from.worker, |number| Asker::new(link.outbox.clone(), number));
        // The status counts the script's ops.
        if !matches!(report, Report::Done { op, .. } | Report::Failed(op, _) if self.controller.is_for_snapshot(op))
        {
            self.counters.count(worker, &report);
        }
        match report {
            Report::Response(number, response) => link.responded(number, response),
            Report::Offer(op, size) => {
                self.counters.relayed_bytes += payload.len() as u64;
                let ops = (self.controller.first_attempt(op), op);
                self.downloads.offered(from, ops, size, payload.clone(), &self.links);
                self.handle(Event::Report { from, report, payload });
            }
            Report::Gathered { op, members, .. } => {
                self.links.confirm(worker, op, members);
                self.handle(Event::Report { from, report, payload });
            }
            Report::Lent(op, token, address) => {
                self.downloads.lent(self.controller.first_attempt(op), op, *token, address)
            }
            Report::Chunk(op) => {
                self.counters.relayed_bytes += payload.len() as u64;
                self.downloads.pulled(op, payload);
            }
            Report::Request(number, ControllerRequest::Put(epoch, key, value)) => {
                self.rendezvous.put(epoch, key, value);
                asker(number).answer(Ok(Bytes::new()));
            }
            Report::Request(number, ControllerRequest::Get(epoch, key)) => {
                self.rendezvous.get(epoch, key, asker(number))
            }
            Report::Request(number, ControllerRequest::Imports) => {
                asker(number).answer(Ok(self.imports.encode()))
            }
            Report::Request(number, ControllerRequest::Print(session, lines)) => {
                let (asker, pid) = (asker(number), link.pid);
                lines.iter().for_each(|text| self.log(worker, pid, Some(session), text));
                asker.answer(Ok(Bytes::new()));
            }
            Report::Request(number, ControllerRequest::Deposit(chunk, bytes)) => {
                let is_wanted = self.controller.is_kept(chunk.session, chunk.share.id);
                let own = self.sessions.find(chunk.session).ok().filter(|_| is_wanted);
                own.into_iter().for_each(|own| own.deposits.put(chunk, bytes.clone()));
                asker(number).answer(Ok(Bytes::new()));
            }
            Report::Request(number, ControllerRequest::Withdraw(chunk)) => {
                let own = self.sessions.find(chunk.session);
                asker(number).answer(own.and_then(|own| own.deposits.find(&chunk)));
            }
            report => {
                self.handle(Event::Report { from, report, payload });
                return true;
            }
        }
        self.handle(Event::Heard(from));
        true
    }
}
