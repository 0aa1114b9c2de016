//! What the server keeps around the controller: the time, and who waits for each response.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use byway_controller::{
    Action, Config, Controller, Event, Incarnation, Request, RequestId, Response,
};
use byway_protocol::{Handle, Result, SessionId, WorkerId};

use crate::fabric::Value;
use crate::membership::Applicant;
use crate::model::Model;

pub struct Server {
    pub controller: Controller,
    pub now: Instant,
    pub model: Model,
    pub waiters: BTreeMap<RequestId, Waiter>,
    /// The host buffers that the controller has not called for, with the workers that need each.
    pub host_buffers: BTreeMap<(SessionId, Handle), (Vec<WorkerId>, Value)>,
    /// The sessions that are in a pause.
    pub recovering: BTreeSet<SessionId>,
    /// The sessions that have been said to have lost their protection.
    pub unprotected: BTreeSet<SessionId>,
    /// Whether a client has been running callbacks for as long as its timeout.
    pub has_waited_for_callback: bool,
    /// The actions that came before an immediate response.
    earlier: VecDeque<Action>,
    last_request: u64,
    /// Whether every event and action is printed, as `BYWAY_TRACE` asks.
    is_traced: bool,
}

pub enum Waiter {
    /// The response is the outcome of the model's record with this number.
    Record(usize),
    /// The same, for a run that must be finished afterwards.
    Plan(usize),
    /// The same, for a download whose bytes the client must get.
    Download(usize),
    Read(SessionId),
    Grant(SessionId),
    Join(Box<Applicant>),
    /// The drain of this process, if one was up in the slot.
    Drain(Option<Incarnation>),
}

impl Server {
    pub fn new(config: Config, now: Instant) -> Self {
        let is_traced = std::env::var_os("BYWAY_TRACE").is_some();
        if is_traced {
            println!("{config:?}");
        }
        Self {
            recovering: BTreeSet::new(),
            unprotected: BTreeSet::new(),
            has_waited_for_callback: false,
            controller: Controller::new(config, now),
            now,
            model: Model::default(),
            waiters: BTreeMap::new(),
            host_buffers: BTreeMap::new(),
            earlier: VecDeque::new(),
            last_request: 0,
            is_traced,
        }
    }

    pub fn handle(&mut self, event: Event) {
        if self.is_traced {
            println!("<- {event:?}");
        }
        self.controller.handle(self.now, event);
    }

    pub fn poll(&mut self) -> Option<Action> {
        self.earlier.pop_front().or_else(|| self.next_action())
    }

    pub fn next_id(&mut self) -> RequestId {
        self.last_request += 1;
        RequestId(self.last_request)
    }

    pub fn request(&mut self, session: SessionId, request: Request, waiter: Waiter) {
        let id = self.next_id();
        self.waiters.insert(id, waiter);
        self.handle(Event::Request { session, id, request });
    }

    /// For a request that is answered at once. No op is sent meanwhile, so batches still form.
    pub fn request_now(&mut self, session: SessionId, request: Request) -> Result<Response> {
        let id = self.next_id();
        self.handle(Event::Request { session, id, request });
        loop {
            match self.next_action().expect("a request was not answered at once") {
                Action::Respond(to, response) if to == id => return response,
                action => self.earlier.push_back(action),
            }
        }
    }

    fn next_action(&mut self) -> Option<Action> {
        let action = self.controller.poll()?;
        if self.is_traced {
            println!("-> {action:?}");
        }
        Some(action)
    }
}
