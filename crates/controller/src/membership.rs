//! The cluster's slots, the worker that is in each, and how a worker joins and is lost.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::net::SocketAddr;

use byway_protocol::{
    Code, DeviceInfo, Error, EventKind, Registration, Result, Topology, Welcome, WorkerId,
    WorkerState,
};

use crate::addresses::{Addresses, WorkerAddress};
use crate::placement::Placements;
use crate::spares::Spare;
use crate::{Action, Controller, MembershipChange, Response, numbering};

/// How many of a lost worker's last lines its error carries.
const LAST_LINES: usize = 8;

/// One of the processes that have had a slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Incarnation {
    /// The slot.
    pub worker: WorkerId,
    /// Its place among those processes, from 1.
    pub number: u64,
}

/// A worker's or a spare's process.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Process {
    /// The name of its machine.
    pub host: String,
    /// Its id there.
    pub pid: u32,
    /// The number of its supervisor, if it has one.
    pub supervisor: Option<u32>,
}

/// One worker's place in the cluster.
#[derive(Default)]
pub struct Slot {
    /// Whether a process is in it, and how far that has come.
    pub state: WorkerState,
    /// The number of the process that is in it, or was last.
    pub incarnation: u64,
    /// What that process said when it joined.
    pub registration: Option<Registration>,
    /// What the last engine that came up in it said.
    pub info: Option<DeviceInfo>,
    /// What has waited unusually long for it.
    pub stall: Option<String>,
    /// The workers for which it has waited as long.
    pub waiting_for: Vec<WorkerId>,
    /// By how much it is slower than its peers, if it steadily is.
    pub straggler: Option<crate::Straggler>,
    /// The heartbeats since anything came from it.
    pub(crate) silent_beats: u32,
    pub(crate) heartbeats: crate::liveness::Heartbeats,
    /// How long it had been stuck, if it is being replaced for that.
    pub(crate) stuck_for: std::time::Duration,
    address: Option<WorkerAddress>,
    /// Whether its process was a spare, and so may have frozen while it waited.
    was_spare: bool,
    /// The process that had its GPUs before, and may still hold their memory.
    predecessor: Option<u32>,
    /// Where it listens for its peers, once it has said so.
    port: Option<u16>,
    /// Why the last worker left, until another is up.
    loss: Option<Error>,
    /// The newest lines of the process that printed last, with its id.
    last_lines: (u32, VecDeque<String>),
}

pub struct Membership {
    pub slots: Vec<Slot>,
    /// How many of them are up.
    pub up: usize,
    /// Those that no process is in.
    free: BTreeSet<WorkerId>,
    addresses: Addresses,
    /// The engine of the last worker that has joined.
    engine: String,
    /// How many of them have had a worker that was up.
    described: usize,
    /// Whether the topology is fixed, which it is once every slot has been filled.
    is_fixed: bool,
}

impl Process {
    pub(crate) fn of(Registration { host, pid, supervisor, .. }: &Registration) -> Self {
        Self { host: host.clone(), pid: *pid, supervisor: *supervisor }
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.host, self.pid)
    }
}

impl Slot {
    /// Whether silence means that its process is lost. An engine may take any time to start.
    pub(crate) fn must_answer(&self) -> bool {
        let is_called = self.state == WorkerState::Starting && self.was_spare;
        self.state == WorkerState::Up || (is_called && self.port.is_none())
    }

    /// Where its worker listens for its peers.
    pub fn address(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.address?.ip, self.port?))
    }

    /// `cause`, followed by the last lines of the process with this id.
    pub fn with_last_lines(&self, pid: u32, cause: &str) -> String {
        let (owner, lines) = &self.last_lines;
        if *owner != pid || lines.is_empty() {
            return cause.into();
        }
        let lines = Vec::from_iter(lines.iter().map(String::as_str));
        format!("{cause}; its last output:\n  {}", lines.join("\n  "))
    }

    /// Whether a process is in it.
    pub fn is_taken(&self) -> bool {
        matches!(self.state, WorkerState::Starting | WorkerState::Up)
    }
}

impl Membership {
    pub fn new(workers: u32) -> Self {
        let slots = (0..workers).map(|_| Slot::default()).collect();
        let free = (0..workers).map(WorkerId).collect();
        let (addresses, engine) = Default::default();
        Self { slots, up: 0, free, addresses, engine, described: 0, is_fixed: false }
    }

    /// The slot of a process, if it is still in it.
    pub fn current(&mut self, who: Incarnation) -> Option<&mut Slot> {
        let slot = self.slots.get_mut(who.worker.index())?;
        (slot.incarnation == who.number && slot.is_taken()).then_some(slot)
    }

    pub fn is_formed(&self) -> bool {
        self.described == self.slots.len()
    }

    pub fn is_up(&self, worker: WorkerId) -> bool {
        self.slots.get(worker.index()).is_some_and(|slot| slot.state == WorkerState::Up)
    }

    pub fn note_port(&mut self, worker: WorkerId, port: u16) {
        self.slots[worker.index()].port = Some(port);
    }

    pub fn note_line(&mut self, worker: WorkerId, pid: u32, line: String) {
        let Some(slot) = self.slots.get_mut(worker.index()) else { return };
        let (owner, lines) = &mut slot.last_lines;
        if std::mem::replace(owner, pid) != pid {
            lines.clear();
        }
        lines.drain(..lines.len().saturating_sub(LAST_LINES - 1));
        lines.push_back(line);
    }

    pub fn suits(&self, worker: WorkerId, new: &Registration) -> bool {
        let old = self.slots[worker.index()].registration.as_ref().filter(|_| self.is_fixed);
        new.slot.is_none_or(|slot| slot == worker)
            && new.devices > 0
            && old.is_none_or(|old| old.devices == new.devices && self.has_gpus_of(old, new))
    }

    /// XLA gathers the topology of several workers once, with the ordinal of each GPU in it.
    fn has_gpus_of(&self, old: &Registration, new: &Registration) -> bool {
        match new.machine.takes_any_gpus {
            true => old.host == new.host,
            false => self.slots.len() == 1 || old.machine.first_gpu == new.machine.first_gpu,
        }
    }

    /// Moves the workers, which fill all slots and have not been welcomed, to their final ones.
    fn renumber(&mut self) -> Option<Vec<WorkerId>> {
        let workers = Vec::from_iter(self.slots.iter().flat_map(|slot| &slot.registration));
        let order = numbering::by_machine(&workers)?;
        let take = |slot: &mut Slot| (slot.registration.take(), slot.address.take());
        let mut left = Vec::from_iter(self.slots.iter_mut().map(take));
        for (slot, from) in self.slots.iter_mut().zip(&order) {
            (slot.registration, slot.address) = std::mem::take(&mut left[from.index()]);
        }
        Some(order)
    }

    /// Gives `None` if the process must wait for a slot, and fails if none would ever suit it.
    pub fn choose_slot(&self, new: &Registration) -> Result<Option<WorkerId>> {
        let refuse = |why: String| Err(Error::new(Code::FailedPrecondition, why));
        let count = self.slots.len();
        // Until the topology is fixed, one that has left does not count: it may have been wrong.
        let engine = &self.engine;
        if (self.is_fixed || self.free.len() < count) && *engine != new.engine {
            return refuse(format!("the cluster runs {engine}, and this worker {}", new.engine));
        }
        // A newcomer leaves the slots of others, who may be on their way back, for last.
        let is_elsewhere = |worker: &WorkerId| {
            let old = self.slots[worker.index()].registration.as_ref();
            old.is_some_and(|old| old.host != new.host)
        };
        let fits = |worker: &WorkerId| self.free.contains(worker) && self.suits(*worker, new);
        let free = || self.free.iter().copied().filter(fits);
        let best = match new.slot {
            _ if new.is_spare && !self.is_fixed => None,
            Some(slot) => Some(slot).filter(fits),
            None => (new.former_slot.filter(fits))
                .or_else(|| free().find(|worker| !is_elsewhere(worker)))
                .or_else(|| free().next()),
        };
        match (best, new.slot) {
            (Some(worker), _) => Ok(Some(worker)),
            (_, Some(slot)) if slot.index() >= count => {
                refuse(format!("slot {slot} is not one of the cluster's, 0 to {}", count - 1))
            }
            _ if (0..count as u32).any(|worker| self.suits(WorkerId(worker), new)) => Ok(None),
            (_, slot) => {
                let gpus = new.machine.first_gpu.map(|first| match new.machine.takes_any_gpus {
                    true => format!(" on {}", new.host),
                    false => format!(" that begin at GPU {first}: give it the --share of a worker"),
                });
                let (devices, gpus) = (new.devices, gpus.unwrap_or_default());
                let slots = slot.map_or("no slot is".into(), |slot| format!("slot {slot} is not"));
                refuse(format!("{slots} for a worker with {devices} devices{gpus}"))
            }
        }
    }
}

impl Controller {
    /// All slots, in order.
    pub fn slots(&self) -> &[Slot] {
        &self.membership.slots
    }

    /// The workers that can take work.
    pub fn up_workers(&self) -> impl Iterator<Item = WorkerId> {
        (0..self.config.workers).map(WorkerId).filter(|&worker| self.membership.is_up(worker))
    }

    /// Whether all workers can take work.
    pub fn is_whole(&self) -> bool {
        self.membership.up == self.slots().len()
    }

    /// The slots that no process is in, in order.
    pub fn free_slots(&self) -> impl ExactSizeIterator<Item = WorkerId> {
        self.membership.free.iter().copied()
    }

    /// Succeeds if a worker can take work, and else says why not.
    pub fn check_up(&self, worker: WorkerId) -> Result<()> {
        if self.membership.is_up(worker) {
            return Ok(());
        }
        let loss = self.slots().get(worker.index()).and_then(|slot| slot.loss.clone());
        Err(loss.unwrap_or_else(|| Error::new(Code::DataLoss, format!("worker {worker} was lost"))))
    }

    /// The process that is in a slot, or was last.
    pub(crate) fn process(&self, worker: WorkerId) -> Process {
        Process::of(self.slots()[worker.index()].registration.as_ref().expect("it has joined"))
    }

    pub(crate) fn ready(&mut self, worker: WorkerId, info: DeviceInfo) {
        let members = &mut self.membership;
        let slot = &mut members.slots[worker.index()];
        if !members.is_fixed || slot.state == WorkerState::Up {
            return;
        }
        let is_first = slot.info.replace(info).is_none();
        slot.state = WorkerState::Up;
        members.up += 1;
        let is_back = slot.loss.take().is_some();
        members.described += usize::from(is_first);
        let forms = is_first && members.is_formed();
        if !self.successor_up(worker) && is_back {
            self.announce(EventKind::Replacement, format!("worker {worker} is up again"));
        }
        self.workers[worker.index()].down = None;
        self.recovery.worker_up(worker);
        self.reform_team(worker);
        self.actions.push_back(Action::Membership(MembershipChange::Up(worker)));
        self.actions.extend(forms.then_some(Action::Membership(MembershipChange::Formed)));
    }

    pub(crate) fn process_ended(&mut self, worker: WorkerId, pid: u32, cause: &str) {
        if let Some(slot) = self.slots().get(worker.index())
            && slot.registration.as_ref().is_some_and(|registration| registration.pid == pid)
        {
            self.lose(Incarnation { worker, number: slot.incarnation }, cause);
        }
    }

    /// Ends an incarnation of a worker, and with it all that needed it.
    pub(crate) fn lose(&mut self, who: Incarnation, cause: &str) {
        if self.vacate(who, cause, false) {
            self.review_spares();
        }
    }

    /// The same for a worker that has notice, and is let go.
    pub(crate) fn release(&mut self, who: Incarnation, cause: &str) {
        self.vacate(who, cause, true);
    }

    /// Returns false if that process has left already.
    fn vacate(&mut self, who: Incarnation, cause: &str, is_released: bool) -> bool {
        let (worker, Some(slot)) = (who.worker, self.membership.current(who)) else { return false };
        let process = Process::of(slot.registration.as_ref().expect("it has joined"));
        let story = slot.with_last_lines(process.pid, cause);
        let message = format!("worker {worker} on {process} was lost: {story}");
        let error =
            Error { is_recoverable: true, ..Error::new(Code::DataLoss, message).on(worker) };
        let silence = self.config.heartbeat_interval() * slot.silent_beats.saturating_sub(1);
        let silence = silence.max(std::mem::take(&mut slot.stuck_for));
        let was_up = std::mem::replace(&mut slot.state, WorkerState::Lost) == WorkerState::Up;
        (slot.loss, slot.port) = (Some(error.clone()), None);
        (slot.stall, slot.straggler) = (None, None);
        self.stalls.forget(worker);
        self.membership.up -= usize::from(was_up);
        self.membership.free.insert(worker);
        self.membership.addresses.set(worker, None);
        self.end_notice(worker, &error);
        if !is_released {
            self.end_lent_recoveries();
            self.record(EventKind::Loss, format!("worker {worker} on {process} was lost: {cause}"));
        }
        self.actions.push_back(Action::Membership(if is_released {
            MembershipChange::Released { worker, process, error: error.clone() }
        } else {
            let (cause, error) = (cause.into(), error.clone());
            let Process { pid, supervisor, .. } = process;
            MembershipChange::Lost { worker, pid, supervisor, cause, error, was_up }
        }));
        self.reform_team(worker);
        if self.membership.is_fixed {
            self.recovery.worker_down(worker, self.now, silence, cause, is_released);
            self.worker_lost(worker, error);
        }
        true
    }

    /// Fails if a process could not connect to the workers.
    pub(crate) fn check_address(&self, new: &Spare) -> Result<()> {
        self.membership.addresses.check(&new.address())
    }

    /// Gives a process a free slot, and welcomes it as soon as every slot has been filled.
    pub(crate) fn admit(&mut self, worker: WorkerId, new: Spare) {
        let (address, Spare { id, mut registration, has_waited, .. }) = (new.address(), new);
        let joined = MembershipChange::Joined(worker, registration.host.clone());
        self.membership.free.remove(&worker);
        self.membership.addresses.set(worker, Some(address));
        self.membership.engine.clone_from(&registration.engine);
        let slot = &mut self.membership.slots[worker.index()];
        let old = slot.registration.take().filter(|old| old.host == registration.host);
        if let Some(old) = old.as_ref().filter(|_| registration.machine.takes_any_gpus) {
            registration.machine.first_gpu = old.machine.first_gpu;
        }
        let gpu = registration.machine.first_gpu;
        let old = old.filter(|old| gpu.is_some() && old.machine.first_gpu == gpu);
        slot.predecessor = old.map(|old| old.pid).filter(|&pid| pid != registration.pid);
        slot.was_spare = has_waited && self.membership.is_fixed;
        (slot.registration, slot.address) = (Some(registration), Some(address));
        (slot.state, slot.silent_beats) = (WorkerState::Starting, 0);
        slot.heartbeats = Default::default();
        slot.incarnation += 1;
        let number = slot.incarnation;
        self.respond(id, Ok(Response::Joined(Incarnation { worker, number })));
        self.actions.push_back(Action::Membership(joined));
        if self.membership.is_fixed {
            self.welcome([worker].into_iter());
        } else if self.membership.free.is_empty() {
            let moves = self.membership.renumber().map(MembershipChange::Renumbered);
            self.actions.extend(moves.map(Action::Membership));
            let counts = self.slots().iter().flat_map(|slot| &slot.registration).map(|r| r.devices);
            self.placements = Placements::new(Topology::new(counts));
            self.membership.is_fixed = true;
            self.welcome(self.topology().workers());
        }
    }

    fn welcome(&mut self, workers: impl Iterator<Item = WorkerId>) {
        // Those that are lost for the moment count too: they will be back where they were.
        let all = Vec::from_iter(self.slots().iter().filter_map(|slot| slot.address));
        let choice = WorkerAddress::choose(&all);
        let (epoch, silence_timeout) = (self.epoch, self.config.silence_timeout());
        for worker in workers {
            let topology = self.topology().clone();
            let slot = &mut self.membership.slots[worker.index()];
            let address = slot.address.as_mut().expect("it has just joined");
            address.settle(choice);
            self.membership.addresses.set(worker, Some(*address));
            let (ip, predecessor) = (address.ip, slot.predecessor);
            let first_gpu = slot.registration.as_ref().and_then(|own| own.machine.first_gpu);
            let welcome =
                Welcome { worker, topology, epoch, ip, silence_timeout, first_gpu, predecessor };
            self.actions.push_back(Action::Welcome(welcome));
        }
    }
}
