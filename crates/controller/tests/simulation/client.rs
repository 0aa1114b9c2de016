//! A client's session: its handles, its pauses, and what it tells the model to expect.

use std::sync::Arc;

use byway_array::DeviceList;
use byway_controller::{Array, Config, Event, Executable, Request, Response};
use byway_protocol::{Handle, OpId, Program, SessionId, ShardRef, Shards, WorkerId};

use crate::callbacks::queue_of;
use crate::fabric::{self, Fabric, Value};
use crate::server::{Server, Waiter};

/// A client takes only this many of the launches that it is granted, so that it asks often.
pub const GRANTED: u64 = 4;

pub struct Client {
    pub session: SessionId,
    pub requests_left: usize,
    pub is_open: bool,
    /// Whether it waits to be read again, or for a grant.
    pub is_paused: bool,
    /// If it paces itself, how many requests it may make before it asks for a grant.
    pub granted: Option<u64>,
    /// The record whose end it waits for before it goes on.
    pub waits_for: Option<usize>,
    /// Its arrays, with the shards that each must name.
    pub arrays: Vec<(Handle, Vec<ShardRef>)>,
    pub programs: Vec<(Handle, Arc<Program>)>,
    /// The executable through which it runs a feature.
    pub plugin: Handle,
    pub deleted: Vec<Handle>,
    pub has_interrupted: bool,
    /// Whether it has turned recovery off.
    pub has_opted_out: bool,
    /// Whether it has done that or had a Ctrl-C while a worker was away or a replay under way.
    pub has_left_recovery: bool,
    /// Whether it has launched a program that is not deterministic.
    pub has_run_noise: bool,
    /// How many requests it has been let make while its callbacks may have needed that.
    pub overfill: usize,
    last_handle: u64,
    /// The newest op at its last interrupt.
    mark: OpId,
}

/// A client, with all that it needs to make a request.
pub struct Turn<'a> {
    pub client: &'a mut Client,
    pub config: &'a Config,
    pub server: &'a mut Server,
    pub fabric: &'a mut Fabric,
    /// The device lists that the sessions like to use, so that their launches meet.
    pub meshes: &'a [DeviceList],
}

/// An array that a client has a handle for.
#[derive(Clone)]
pub struct Held {
    pub handle: Handle,
    pub array: Array,
    pub shards: Vec<ShardRef>,
}

impl Client {
    pub fn new(session: SessionId, requests_left: usize, is_paced: bool) -> Self {
        Self {
            session,
            requests_left,
            is_open: false,
            is_paused: false,
            granted: is_paced.then_some(0),
            waits_for: None,
            arrays: Vec::new(),
            programs: Vec::new(),
            plugin: Handle(0),
            deleted: Vec::new(),
            has_interrupted: false,
            has_opted_out: false,
            has_left_recovery: false,
            has_run_noise: false,
            overfill: 0,
            last_handle: 0,
            mark: OpId(0),
        }
    }

    pub fn new_handles(&mut self, count: usize) -> Vec<Handle> {
        let first = self.last_handle + 1;
        self.last_handle += count as u64;
        (first..=self.last_handle).map(Handle).collect()
    }

    /// A session that is read is below its limit, and one that is not has had no room since.
    pub fn check_back_pressure(&self, server: &Server, config: &Config) {
        if !self.is_open || self.requests_left == 0 || self.granted.is_some() {
            return;
        }
        let limit = config.limits.session_ops;
        if self.is_paused {
            let ops = server.controller.session_size(self.session).ops;
            assert!(4 * ops > 3 * limit, "a session is paused with {ops} of {limit} ops");
        } else {
            let ops = server.model.unfinished_ops(self.session);
            assert!(ops < limit, "a session is read with {ops} of {limit} ops");
        }
    }
}

impl Turn<'_> {
    pub fn open(&mut self) {
        self.client.is_open = true;
        self.server.handle(Event::OpenCallbackQueue(queue_of(self.client.session)));
        self.client.plugin = self.load(Executable::Plugin { donated: Vec::new() });
        if self.client.granted.is_some() {
            self.ask(Request::Paced);
        }
        // As a script does that uses the elastic manager.
        if self.fabric.recovers && self.fabric.rates.notice > 0. && self.fabric.rng.u8(..8) == 0 {
            self.opt_out();
        }
    }

    /// Makes the next request, unless the client has none or must wait.
    pub fn step(&mut self) -> bool {
        let (client, records) = (&mut *self.client, &self.server.model.records);
        let waits = client.waits_for.is_some_and(|record| records[record].outcome.is_none());
        if !client.is_open || client.requests_left == 0 || waits || client.is_paused {
            return false;
        }
        let session = client.session;
        if client.granted == Some(0) {
            client.is_paused = true;
            self.server.request(session, Request::Grant(0), Waiter::Grant(session));
            return true;
        }
        client.requests_left -= 1;
        client.granted = client.granted.map(|granted| granted - 1);
        self.check_log();
        let rate = self.fabric.rates.interrupt;
        if self.fabric.rng.f64() < rate / 2.5 {
            self.close()
        } else if self.fabric.rng.f64() < rate {
            self.interrupt()
        } else if self.fabric.recovers && self.fabric.rng.f64() < rate / 4. {
            self.opt_out()
        } else {
            self.request()
        };
        if self.server.controller.must_pause(session) {
            let is_held =
                self.fabric.topology.workers().any(|w| self.server.controller.has_notice(w));
            assert!(
                self.client.granted.is_none() || is_held,
                "a session that paces itself was paused"
            );
            self.fabric.counters.count("session paused");
            self.client.is_paused = true;
            self.server.request(session, Request::Read, Waiter::Read(session));
        }
        true
    }

    /// What a user may do about a script that waits for a recovery.
    pub fn step_in(&mut self) {
        match self.fabric.rng.u8(..3) {
            0 => self.close(),
            1 => self.interrupt(),
            _ => self.opt_out(),
        }
    }

    /// Lets go of all its arrays.
    pub fn release(&mut self) {
        let handles = self.client.arrays.drain(..).map(|(handle, _)| handle).collect();
        self.ask(Request::Destruct(handles));
    }

    pub fn close(&mut self) {
        let session = self.client.session;
        if self.server.recovering.contains(&session) {
            self.fabric.counters.count("recovery: session closed in a pause");
        }
        let unfinished = self.server.model.records.iter_mut().filter(|r| r.outcome.is_none());
        unfinished.filter(|r| r.session == session).for_each(|record| record.is_orphan = true);
        self.server.handle(Event::CloseSession(session));
        self.server.handle(Event::CloseCallbackQueue(queue_of(session)));
        self.client.arrays.clear();
        self.client.is_open = false;
    }

    /// Makes a request that must succeed at once.
    pub fn ask(&mut self, request: Request) -> Response {
        self.server.request_now(self.client.session, request).expect("a request was refused")
    }

    pub fn load(&mut self, executable: Executable) -> Handle {
        let Response::Loaded(handle) = self.ask(Request::Load(executable)) else { panic!() };
        handle
    }

    pub fn array(&self, handle: Handle) -> Array {
        self.server.controller.arrays(self.client.session, &[handle]).unwrap().remove(0)
    }

    pub fn held(&self) -> Vec<Held> {
        let held = |(handle, shards)| Held { handle, array: self.array(handle), shards };
        self.client.arrays.iter().cloned().map(held).collect()
    }

    /// Enters an op that has just been queued in the model, and keeps its results.
    pub fn record(
        &mut self,
        op: Option<OpId>,
        workers: Vec<WorkerId>,
        inputs: Vec<ShardRef>,
        results: Vec<(Handle, Vec<Value>)>,
    ) -> usize {
        let mut outputs = Vec::new();
        for (handle, values) in results {
            let array = self.array(handle);
            let &Shards::Whole(buffer) = array.shards() else { panic!("a result is a buffer") };
            let shard = |&device| ShardRef { buffer, device };
            let shards: Vec<_> = array.spec().devices().iter().map(shard).collect();
            outputs.extend(shards.iter().copied().zip(values));
            self.client.arrays.push((handle, shards));
        }
        self.server.model.expect((self.client.session, op), workers, inputs, outputs)
    }

    /// Like [`record`](Self::record), and waits for the op.
    pub fn expect(
        &mut self,
        op: OpId,
        workers: Vec<WorkerId>,
        inputs: Vec<ShardRef>,
        results: Vec<(Handle, Vec<Value>)>,
    ) -> usize {
        let record = self.record(Some(op), workers, inputs, results);
        self.server.request(self.client.session, Request::WaitForOp(op), Waiter::Record(record));
        record
    }

    /// However long a script runs, its log outgrows the limit only by what it has been granted.
    fn check_log(&mut self) {
        let logged = self.server.controller.recovery_status(self.client.session).logged_ops;
        let most = self.config.limits.logged_ops + GRANTED as usize + self.client.overfill;
        assert!(logged <= most, "a log has {logged} entries");
        if self.server.model.records.len() == 100 && most < 50 && logged > 0 {
            self.fabric.counters.count("recovery: log bounded in a long run");
        }
    }

    fn note_leaving(&mut self) {
        let controller = &self.server.controller;
        self.client.has_left_recovery |=
            controller.recovery_status(self.client.session).is_recovering
                || controller.up_workers().count() < self.config.workers as usize;
    }

    fn opt_out(&mut self) {
        self.note_leaving();
        self.client.has_opted_out = true;
        self.ask(Request::DisableRecovery);
    }

    /// Ctrl-C. What the workers have been sent is spared, unless it has outlived one already.
    fn interrupt(&mut self) {
        let Client { session, mark, .. } = *self.client;
        for record in self.server.model.records.iter_mut().filter(|r| r.session == session) {
            let is_spared = !record.attempts.is_empty() && record.op.is_some_and(|op| op > mark);
            record.is_interrupted |= record.outcome.is_none() && !is_spared;
        }
        self.client.has_interrupted = true;
        self.note_leaving();
        self.ask(Request::Interrupt(fabric::interrupted()));
        self.ask(Request::Mark);
        self.client.mark = self.server.controller.newest_op();
    }
}
