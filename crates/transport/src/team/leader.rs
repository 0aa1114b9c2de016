//! Keeps a link to each member, passes commands on, and reports a launch once for all of them.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use byway_protocol::{CodeChunk, Lead, Members, OpId, Report, Result, Shared};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::task::JoinSet;

use super::{Outcome, Relayed};
use crate::{Credentials, Inbox, Outbox, Role, Stream, dial, encode_frame};

/// How long it waits before it dials a member again.
const REDIAL: Duration = Duration::from_secs(1);

/// Dropping it closes its links.
pub struct Leader {
    state: Arc<Mutex<State>>,
    _links: JoinSet<()>,
}

struct State {
    term: u64,
    controller: Outbox,
    /// By position in the team.
    links: FxHashMap<u32, Outbox>,
    launches: FxHashMap<OpId, Progress>,
}

struct Progress {
    silent: Members,
    done: Members,
    micros: u32,
}

impl Leader {
    pub fn start(lead: Lead, controller: Outbox, credentials: &Option<Credentials>) -> Self {
        let (term, links, launches) = (lead.term, Default::default(), Default::default());
        let state = Arc::new(Mutex::new(State { term, controller, links, launches }));
        let link = |(member, address)| keep(state.clone(), member, address, credentials.clone());
        let _links = (1..Members::BITS).zip(lead.members).map(link).collect();
        Self { state, _links }
    }

    pub fn relay(&self, shared: &Shared) {
        let mut frame = Vec::new();
        encode_frame(&Relayed::Shared(shared.clone()), 0, &mut frame);
        let (mut state, mut silent) = (self.state.lock(), 0);
        for (member, link) in state.links.iter().filter(|link| shared.relay_to >> link.0 & 1 == 1) {
            link.send_encoded(&frame);
            silent |= 1 << member;
        }
        if let Some(op) = shared.launch.filter(|_| silent != 0) {
            state.launches.insert(op, Progress { silent, done: 0, micros: 0 });
        }
    }

    pub fn relay_code(&self, chunk: &CodeChunk) {
        let (state, message) = (self.state.lock(), Relayed::Code(chunk.clone()));
        for (_, link) in state.links.iter().filter(|link| chunk.relay_to >> link.0 & 1 == 1) {
            drop(link.send_bulk(&message, chunk.bytes.clone()));
        }
    }

    /// Leaves the leader's own report to go out with its members', unless they have all answered.
    pub fn answer_with_members(&self, op: OpId, report: &Report) -> bool {
        let state = self.state.lock();
        let is_open = state.launches.contains_key(&op);
        if is_open {
            state.controller.send_later(report);
        }
        is_open
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        let state = self.state.lock();
        state.links.values().for_each(Outbox::abort);
        state.controller.flush();
    }
}

impl State {
    fn set_link(&mut self, member: u32, link: Option<Outbox>) {
        match link {
            Some(link) => drop(self.links.insert(member, link)),
            None => self.links.remove(&member).iter().for_each(Outbox::abort),
        }
        let members = self.links.keys().map(|member| 1 << member).sum();
        self.controller.send(&Report::Reaches { term: self.term, members });
    }

    fn heard(&mut self, member: u32, Outcome { op, micros }: Outcome) {
        let Some(launch) = self.launches.get_mut(&op) else { return };
        launch.silent &= !(1 << member);
        if let Some(micros) = micros {
            launch.done |= 1 << member;
            launch.micros = launch.micros.max(micros);
        }
        if let Progress { silent: 0, done: members, micros } = *launch {
            self.launches.remove(&op);
            self.controller.send(&Report::Gathered { op, members, micros });
        }
    }
}

async fn keep(
    state: Arc<Mutex<State>>,
    member: u32,
    address: SocketAddr,
    credentials: Option<Credentials>,
) {
    loop {
        let stream = dial(&address.into(), Role::Leader, credentials.as_ref()).await;
        // The kernel would otherwise hold megabytes of a program for each member.
        match stream.map(Stream::into_control_link) {
            Err(error) => tracing::debug!("cannot reach a member of the team: {error}"),
            Ok((inbox, link)) => {
                state.lock().set_link(member, Some(link));
                let Err(error) = listen(&state, member, inbox).await;
                tracing::debug!("the link to the member at {address} has ended: {error}");
                let mut state = state.lock();
                state.set_link(member, None);
                let open: Vec<OpId> = state.launches.keys().copied().collect();
                open.into_iter().for_each(|op| state.heard(member, Outcome { op, micros: None }));
            }
        }
        tokio::time::sleep(REDIAL).await;
    }
}

async fn listen(state: &Mutex<State>, member: u32, mut inbox: Inbox) -> Result<Infallible> {
    loop {
        let outcome = inbox.next().await?.message;
        state.lock().heard(member, outcome);
    }
}
