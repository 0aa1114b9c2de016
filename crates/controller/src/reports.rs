//! What follows from a worker's report.

use bytes::Bytes;
use byway_protocol::{Code, ControllerRequest, Error, Report, Result, SessionId, WorkerId, encode};

use crate::{Action, Controller, Incarnation};

impl Controller {
    pub(crate) fn take_report(&mut self, from: Incarnation, report: Report, payload: Bytes) {
        if !self.hear(from) {
            return;
        }
        let worker = from.worker;
        match report {
            Report::Done { op, micros } => {
                if !payload.is_empty() {
                    self.note_kept(worker, op, &payload);
                    self.runs.note_reply(self.first_attempt(op), payload);
                }
                self.done(worker, op, micros);
            }
            Report::Gathered { op, members, micros } => {
                self.teams.note_reported(worker, members);
                self.all_done(self.teams.members(worker, members), op, micros);
            }
            Report::Failed(op, error) => self.failed(worker, op, error),
            Report::Alive(probe) => {
                self.alive(worker, probe);
                self.probes.answered(probe, worker);
            }
            Report::Progress(all) => self.take_progress(worker, all),
            Report::LaunchTimes(all) => self.take_times(worker, all),
            Report::Reaches { term, members } => self.leader_reaches(worker, term, members),
            Report::HasCode(program) => self.has_code(worker, program),
            Report::Listening(port) => self.membership.note_port(worker, port),
            Report::Ready(Ok(info)) => self.ready(worker, info),
            Report::Ready(Err(error)) => self.lose(from, &format!("it could not start: {error}")),
            Report::Request(number, request) => self.take_worker_request(from, number, request),
            Report::Notice => self.take_notice(worker),
            Report::Evicted => self.evicted(worker),
            Report::Offer(op, size) => self.log_offer(op, size, &payload),
            // These carry bytes, which the caller moves.
            Report::Lent(..) | Report::Chunk(_) | Report::Response(..) => {}
        }
    }

    fn take_worker_request(&mut self, from: Incarnation, number: u64, request: ControllerRequest) {
        let answer = match request {
            ControllerRequest::Callback { queue, body, site } => {
                return self.call_back(queue, (from, number), body, site);
            }
            ControllerRequest::Locate(peer) => self.locate(peer),
            ControllerRequest::Allowlist => Ok(encode(&self.allowlist(from.worker))),
            ControllerRequest::Claim(session, key) => self.claim(from, session, key),
            other => Err(Error::invalid(format!("the caller must answer {other:?} itself"))),
        };
        self.actions.push_back(Action::Answer(from, number, answer));
    }

    fn locate(&self, peer: WorkerId) -> Result<Bytes> {
        self.check_up(peer)?;
        let unknown = || Error::invalid(format!("worker {peer} has named no port"));
        Ok(encode(&self.slots()[peer.index()].address().ok_or_else(unknown)?))
    }

    /// Fails if an earlier incarnation has made this state, so that nothing silently starts afresh.
    fn claim(&mut self, from: Incarnation, session: SessionId, key: u64) -> Result<Bytes> {
        let Incarnation { worker, number } = from;
        let claims = self.sessions.get_mut(&session).map(|session| &mut session.claims);
        if claims.is_some_and(|claims| *claims.entry((worker, key)).or_insert(number) != number) {
            let message = format!("its state was lost with an earlier worker {worker}");
            return Err(Error::new(Code::DataLoss, message));
        }
        Ok(Bytes::new())
    }
}
