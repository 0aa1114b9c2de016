//! The bytes that pass through the server or stay in it: uploads, downloads and deposited shares.
//!
//! It follows `crates/server/src/client/{upload,download}.rs`.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use byway_controller::{Event, Feed, Incarnation, Request, WorkerSet};
use byway_protocol::{
    Command, Handle, INLINE_BYTES, KeptId, OpId, Report, Result, SessionId, Share, ShareChunk,
    decode,
};

use crate::fabric::{self, Value};
use crate::process::{Health, Message};
use crate::scenario::Defect;
use crate::server::Waiter;
use crate::shares;
use crate::world::World;

/// A kept host buffer, once the client has sent it or broken off.
type KeptPart = Rc<OnceCell<Result<Value>>>;

#[derive(Default)]
pub struct HostIo {
    /// The parts of uploads that the controller has called for.
    feeding: Vec<UploadPart>,
    /// With their size, by the op that each upload began as.
    uploads: BTreeMap<OpId, (Vec<KeptPart>, u64)>,
    deposits: BTreeMap<Share, (Bytes, u64)>,
    /// The newest offer for each record of a download that its client has yet to get.
    offers: BTreeMap<usize, (Incarnation, Value)>,
    /// The records of the large downloads that are being read.
    pulls: Vec<usize>,
}

/// A host buffer on its way to the workers.
struct UploadPart {
    op: OpId,
    part: u32,
    workers: WorkerSet,
    /// There is none if it comes from what was kept.
    from_client: Option<Value>,
    kept: KeptPart,
}

impl HostIo {
    pub fn is_empty(&self) -> bool {
        self.uploads.is_empty() && self.deposits.is_empty() && self.offers.is_empty()
    }

    pub fn forget(&mut self, uploads: &[OpId], kept: &[KeptId]) {
        uploads.iter().for_each(|upload| drop(self.uploads.remove(upload)));
        self.deposits.retain(|share, _| !kept.contains(&share.id));
    }
}

impl World {
    pub fn call_for(
        &mut self,
        (session, op): (SessionId, OpId),
        parts: Vec<(Handle, WorkerSet)>,
        feed: Feed,
    ) {
        assert!(self.fabric.recovers || feed == Feed::Once, "an upload is kept without recovery");
        for ((handle, workers), part) in parts.into_iter().zip(0..) {
            let (mut from_client, mut kept) = (None, KeptPart::default());
            if let Feed::Again(first) = feed {
                self.fabric.counters.count("recovery: upload fed again");
                let upload = self.host_io.uploads.get(&first);
                kept =
                    upload.expect("a replay needs an upload that is gone").0[part as usize].clone();
            } else {
                let buffer = self.server.host_buffers.remove(&(session, handle));
                let (wanted, value) = buffer.expect("a host buffer was called for twice");
                assert_eq!(*workers, wanted, "a host buffer goes to the wrong workers");
                if let Feed::Keep(first) = feed {
                    let (parts, bytes) = self.host_io.uploads.entry(first).or_default();
                    parts.push(kept.clone());
                    *bytes += self.fabric.bytes(&value);
                    self.check_memory();
                }
                from_client = Some(value);
            }
            self.host_io.feeding.push(UploadPart { op, part, workers, from_client, kept });
        }
    }

    /// Sends one part of an upload, or has its client break off.
    pub fn feed(&mut self) -> bool {
        let feeding = &mut self.host_io.feeding;
        let is_there =
            |&n: &usize| feeding[n].from_client.is_some() || feeding[n].kept.get().is_some();
        let ready = Vec::from_iter((0..feeding.len()).filter(is_there));
        let Some(index) = self.fabric.rng.choice(ready) else { return false };
        let UploadPart { op, part, workers, from_client, kept } = feeding.swap_remove(index);
        let read = || match self.fabric.draw_fault(op) {
            Ok(()) => Ok(from_client.unwrap()),
            Err(_) => Err(fabric::fault(op)),
        };
        let payload = match kept.get_or_init(read).clone() {
            Ok(value) => value,
            Err(error) => {
                self.server.handle(Event::UploadFailed(op, error));
                return true;
            }
        };
        let command = Command::Chunk { op, part, total: 0 };
        let message = Message { command, payload, order: None, shared: None };
        for worker in workers.iter() {
            if let Some(process) = self.slots[worker.index()].as_mut().filter(|p| p.is_up) {
                process.commands.send(message.clone());
            }
        }
        self.server.handle(Event::PartSent(op));
        true
    }

    /// The controller sees the bytes of a download only if they are few.
    pub fn take_offer(&mut self, from: Incarnation, op: OpId, bytes: Bytes) {
        let (value, size): (Value, _) = (decode(&bytes).unwrap(), bytes.len() as u64);
        self.fabric.counters.count("download checked");
        let record = self.server.model.check_download(op, &value);
        let is_hidden = self.fabric.defect == Some(Defect::UncheckedDownloads);
        let payload = if self.is_large(&value) || is_hidden { Bytes::new() } else { bytes };
        let size = if is_hidden && !self.is_large(&value) { 0 } else { size };
        if self.server.model.records[record].outcome.is_none() && !self.is_pulling(record) {
            self.host_io.offers.insert(record, (from, value));
        }
        self.server.handle(Event::Report { from, report: Report::Offer(op, size), payload });
    }

    /// Takes the outcome of a download's op. Its client gets a small one at once.
    pub fn end_download(&mut self, record: usize, outcome: Result<()>) {
        let offer = self.host_io.offers.get(&record).filter(|_| outcome.is_ok());
        match offer.map(|(_, value)| value) {
            Some(value) if self.is_large(value) && self.fabric.recovers => {
                return self.host_io.pulls.push(record);
            }
            Some(value) => {
                let session = self.server.model.records[record].session;
                value.iter().for_each(|&row| self.sightings.see(session, row));
            }
            None => assert!(outcome.is_err(), "a download has ended without its bytes"),
        }
        self.host_io.offers.remove(&record);
        self.resolve(record, outcome);
    }

    /// Reads a large download to its end, or asks for it again if its worker has been lost.
    pub fn pull(&mut self) -> bool {
        let holder = |record: &usize| {
            let (holder, _) = self.host_io.offers[record];
            self.slots[holder.worker.index()].as_ref().filter(|process| process.id == holder)
        };
        let can_move = |record| holder(record).is_none_or(|p| p.health == Health::Running);
        let Some(index) = self.host_io.pulls.iter().position(can_move) else { return false };
        let is_there = holder(&self.host_io.pulls[index]).is_some();
        let record = self.host_io.pulls.swap_remove(index);
        let download = &self.server.model.records[record];
        let (session, op, is_orphan) = (download.session, download.op.unwrap(), download.is_orphan);
        self.host_io.offers.remove(&record);
        if is_there || is_orphan {
            self.fabric.counters.count("download: large one read");
            self.server.handle(Event::DownloadEnded(session, op));
            self.resolve(record, Ok(()));
        } else {
            self.fabric.counters.count("download: large one asked for again");
            self.server.request(session, Request::DownloadAgain(op), Waiter::Download(record));
        }
        true
    }

    pub fn deposit(&mut self, chunk: ShareChunk, bytes: Bytes) -> Result<Bytes> {
        self.poll();
        if self.server.controller.is_kept(chunk.session, chunk.share.id) {
            self.fabric.counters.count("recovery: share deposited");
            let values: Vec<Value> = decode(&bytes).unwrap();
            let size = values.iter().map(|value| self.fabric.bytes(value)).sum();
            self.host_io.deposits.insert(chunk.share, (bytes, size));
            self.check_memory();
        }
        Ok(Bytes::new())
    }

    pub fn withdraw(&mut self, chunk: ShareChunk) -> Result<Bytes> {
        self.fabric.counters.count("recovery: share withdrawn");
        let deposit = self.host_io.deposits.get(&chunk.share);
        deposit.map(|(bytes, _)| bytes.clone()).ok_or_else(shares::dropped)
    }

    fn is_large(&self, value: &Value) -> bool {
        self.fabric.bytes(value) > INLINE_BYTES as u64
    }

    fn is_pulling(&self, record: usize) -> bool {
        self.host_io.pulls.contains(&record)
    }

    fn check_memory(&self) {
        let HostIo { uploads, deposits, .. } = &self.host_io;
        let sizes = uploads.values().map(|kept| kept.1).chain(deposits.values().map(|kept| kept.1));
        let (held, limit) = (sizes.sum::<u64>(), self.config.recovery.memory);
        assert!(held <= limit, "the server holds {held} bytes, and may hold {limit}");
    }
}
