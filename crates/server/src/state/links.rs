//! The sending half of each worker's connection, and the requests that it has yet to answer.

use bytes::Bytes;
use byway_controller::{CodeDelivery, Incarnation, TeamDelivery, team_members};
use byway_protocol::{
    Admission, CodeChunk, Command, Error, HEARTBEAT, INLINE_BYTES, Members, OpId, Program,
    ProgramId, Result, Shared, Stats, WorkerId, WorkerRequest, decode, encode,
};
use byway_transport::{FRAGMENT_BYTES, Outbox, encode_frame};
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use super::backlogs::Backlogs;

pub struct Links {
    /// By slot, each with the number of its incarnation.
    links: Vec<Option<(u64, Link)>>,
    /// By the slot that it joined in, each process that was renumbered: as it was, and as it is.
    moved: Vec<Option<(Incarnation, Incarnation)>>,
    backlogs: Backlogs,
    last_request: u64,
    frame: Vec<u8>,
}

pub struct Link {
    pub outbox: Outbox,
    pub pid: u32,
    /// The newest that it has sent.
    pub stats: Stats,
    /// Whether it may be able to read this process's memory.
    pub is_same_host: bool,
    requests: FxHashMap<u64, oneshot::Sender<Result<Bytes>>>,
    /// Ends the task that reads the connection: at once if it is dropped, and else gently.
    reader: oneshot::Sender<()>,
}

/// A worker that waits for the answer to one of its requests.
pub struct Asker {
    outbox: Outbox,
    number: u64,
}

impl Asker {
    pub fn new(outbox: Outbox, number: u64) -> Self {
        Self { outbox, number }
    }

    pub fn answer(self, answer: Result<Bytes>) {
        self.outbox.send(&Command::Response(self.number, answer));
    }
}

impl Link {
    pub fn new(outbox: Outbox, pid: u32, is_same_host: bool, reader: oneshot::Sender<()>) -> Self {
        let (stats, requests) = Default::default();
        Self { outbox, pid, stats, is_same_host, requests, reader }
    }

    pub fn refuse(self, why: Error) {
        self.outbox.send(&Err::<Admission, _>(why));
        let _ = self.reader.send(());
    }

    pub fn responded(&mut self, number: u64, response: Result<Bytes>) {
        match (self.requests.remove(&number), response) {
            (Some(task), response) => drop(task.send(response)),
            (None, Ok(stats)) if number == HEARTBEAT => {
                self.stats = decode(&stats).unwrap_or_default()
            }
            (None, _) => {}
        }
    }

    pub fn open_requests(&self) -> usize {
        self.requests.len()
    }
}

impl Links {
    pub fn new(workers: u32) -> Self {
        let (links, moved) = ((0..workers).map(|_| None).collect(), vec![None; workers as usize]);
        Self { links, moved, backlogs: Backlogs::new(workers), last_request: 0, frame: Vec::new() }
    }

    pub fn add(&mut self, of: Incarnation, link: Link) {
        self.links[of.worker.index()] = Some((of.number, link));
    }

    /// Gives each slot the link of the one that is named for it.
    pub fn renumber(&mut self, order: &[WorkerId]) {
        let of = |worker| self.find(worker).expect("all slots are taken").0;
        let places = Vec::from_iter((0..order.len() as u32).map(WorkerId).map(of));
        let mut old = std::mem::take(&mut self.links);
        for (&to, from) in places.iter().zip(order) {
            self.moved[from.index()] = Some((places[from.index()], to));
            self.links.push(old[from.index()].take().map(|(_, link)| (to.number, link)));
        }
    }

    /// What has become of the process that joined as this incarnation.
    pub fn renumbered(&self, joined: Incarnation) -> Incarnation {
        self.moved[joined.worker.index()]
            .filter(|(from, _)| *from == joined)
            .map_or(joined, |m| m.1)
    }

    /// Closes a worker's connection, and fails the requests that it has not answered.
    pub fn remove(&mut self, worker: WorkerId, error: &Error) {
        self.catch_up(worker);
        if let Some((_, link)) = self.links[worker.index()].take() {
            link.outbox.abort();
            link.requests.into_values().for_each(|task| drop(task.send(Err(error.clone()))));
        }
    }

    /// The same for a worker that is told to exit, and closes the connection itself.
    pub fn release(&mut self, worker: WorkerId, error: &Error) {
        self.catch_up(worker);
        if let Some((_, link)) = self.links[worker.index()].take() {
            link.outbox.send(&Command::Leave);
            link.requests.into_values().for_each(|task| drop(task.send(Err(error.clone()))));
            let _ = link.reader.send(());
        }
    }

    pub fn find(&self, worker: WorkerId) -> Option<(Incarnation, &Link)> {
        let (number, link) = self.links[worker.index()].as_ref()?;
        Some((Incarnation { worker, number: *number }, link))
    }

    /// The link to a process, if it is still a worker.
    pub fn current(&mut self, of: Incarnation) -> Option<&mut Link> {
        let (number, link) = self.links[of.worker.index()].as_mut()?;
        (*number == of.number).then_some(link)
    }

    pub fn outbox(&self, worker: WorkerId) -> Option<&Outbox> {
        self.links[worker.index()].as_ref().map(|(_, link)| &link.outbox)
    }

    /// Sends a worker a command that need not keep its order with the controller's.
    pub fn tell(&self, to: Incarnation, command: &Command) {
        let link = self.find(to.worker).filter(|(current, _)| *current == to);
        link.into_iter().for_each(|(_, link)| link.outbox.send(command));
    }

    pub fn request(
        &mut self,
        to: WorkerId,
        request: WorkerRequest,
    ) -> oneshot::Receiver<Result<Bytes>> {
        let (sender, response) = oneshot::channel();
        self.catch_up(to);
        if let Some((_, link)) = &mut self.links[to.index()] {
            self.last_request += 1;
            link.requests.insert(self.last_request, sender);
            link.outbox.send(&Command::Request(self.last_request, request));
        }
        response
    }

    /// Sends a command to all these workers. Heartbeats and aborts pass whatever is unsent.
    pub fn send(&mut self, workers: &[WorkerId], command: &Command, payload: &[u8]) {
        workers.iter().for_each(|&worker| self.catch_up(worker));
        match command {
            _ if workers.is_empty() => {}
            Command::Request(HEARTBEAT, _)
            | Command::Probe(_)
            | Command::Progress(_)
            | Command::Resume { .. } => self.send_urgent(workers, command),
            // It may pass its op, so a worker keeps it until the second copy has come in order.
            Command::Cancel(op, error) => {
                let cancel = Command::Cancel(*op, error.abridged());
                self.send_urgent(workers, &cancel);
                self.send_in_order(workers, &cancel, &[]);
            }
            _ => self.send_in_order(workers, command, payload),
        }
    }

    fn send_urgent(&self, workers: &[WorkerId], command: &Command) {
        let outboxes = workers.iter().filter_map(|&worker| self.outbox(worker));
        outboxes.for_each(|outbox| outbox.send_urgent(command));
    }

    /// Encodes a command once for all these workers.
    fn send_in_order(&mut self, workers: &[WorkerId], command: &Command, payload: &[u8]) {
        self.frame.clear();
        encode_frame(command, payload.len(), &mut self.frame);
        self.frame.extend_from_slice(payload);
        // A program is not copied for each worker.
        let is_large = self.frame.len() > 2 * INLINE_BYTES;
        let large = is_large.then(|| Bytes::from(std::mem::take(&mut self.frame)));
        for outbox in workers.iter().filter_map(|&worker| self.outbox(worker)) {
            match &large {
                Some(frame) => outbox.send_shared(frame.clone()),
                None => outbox.send_encoded(&self.frame),
            }
        }
    }

    /// Writes a command to the leaders, and leaves it for later for those that they pass it on to.
    pub fn relay(&mut self, teams: &[TeamDelivery], command: &Command, oldest: OpId) {
        let launch = if let Command::Launch(launch) = command { Some(launch.op) } else { None };
        let body = encode(command);
        for team @ &TeamDelivery { leader, members, number, relay_to } in teams {
            self.frame.clear();
            let shared = Shared { number, relay_to, launch, oldest, body: body.clone() };
            encode_frame(&Command::Shared(shared), 0, &mut self.frame);
            for worker in team_members(leader, members & !relay_to) {
                self.catch_up(worker);
                self.outbox(worker).inspect(|outbox| outbox.send_encoded(&self.frame));
            }
            self.backlogs
                .push(team, launch, &self.frame, |to, frames| leave(&self.links, to, frames));
        }
    }

    /// Writes a program in chunks, which other commands may pass. All copies share their memory.
    pub fn send_code(&mut self, id: ProgramId, program: &Program, deliveries: &[CodeDelivery]) {
        let code = encode(program);
        for &CodeDelivery { to, relay_to, after } in deliveries {
            self.catch_up(to);
            let Some(outbox) = self.outbox(to) else { continue };
            for start in (0..code.len()).step_by(FRAGMENT_BYTES) {
                let end = code.len().min(start + FRAGMENT_BYTES);
                let (offset, is_last, bytes) = (start as u64, end == code.len(), Bytes::new());
                let chunk = CodeChunk { program: id, offset, is_last, relay_to, after, bytes };
                drop(outbox.send_bulk(&Command::Code(chunk), code.slice(start..end)));
            }
        }
    }

    /// Takes a leader's report that these members are done with a launch.
    pub fn confirm(&mut self, leader: WorkerId, op: OpId, members: Members) {
        self.backlogs.confirm(leader, op, members);
    }

    pub fn flush(&mut self, workers: &[WorkerId]) {
        workers.iter().for_each(|&worker| self.catch_up(worker));
        workers.iter().filter_map(|&worker| self.outbox(worker)).for_each(Outbox::flush);
    }

    /// Has what was left for later go out before whatever a worker is sent next.
    fn catch_up(&mut self, worker: WorkerId) {
        leave(&self.links, worker, self.backlogs.take(worker));
    }
}

fn leave(links: &[Option<(u64, Link)>], worker: WorkerId, frames: &[u8]) {
    if let (false, Some((_, link))) = (frames.is_empty(), &links[worker.index()]) {
        link.outbox.send_encoded_later(frames);
    }
}
