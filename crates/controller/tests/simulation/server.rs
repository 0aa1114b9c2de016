//! What the server keeps around the controller: the time, and who waits for each response.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use byway_controller::{Action, Config, Controller, Event, Request, RequestId, Response};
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
    /// The actions that came before an immediate response.
    earlier: VecDeque<Action>,
    last_request: u64,
}

pub enum Waiter {
    /// The response is the outcome of the model's record with this number.
    Record(usize),
    /// The same, for a run that must be finished afterwards.
    Plan(usize),
    Read(SessionId),
    Grant(SessionId),
    Join(Applicant),
}

impl Server {
    pub fn new(config: Config, now: Instant) -> Self {
        Self {
            controller: Controller::new(config, now),
            now,
            model: Model::default(),
            waiters: BTreeMap::new(),
            host_buffers: BTreeMap::new(),
            earlier: VecDeque::new(),
            last_request: 0,
        }
    }

    pub fn handle(&mut self, event: Event) {
        self.controller.handle(self.now, event);
    }

    pub fn poll(&mut self) -> Option<Action> {
        self.earlier.pop_front().or_else(|| self.controller.poll())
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
            match self.controller.poll().expect("a request was not answered at once") {
                Action::Respond(to, response) if to == id => return response,
                action => self.earlier.push_back(action),
            }
        }
    }
}
