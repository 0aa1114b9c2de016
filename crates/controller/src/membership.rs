//! The cluster's slots, the worker that is in each, and how a worker joins and is lost.

use std::collections::{BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};

use byway_protocol::{
    Code, DeviceInfo, Error, Registration, Result, Topology, Welcome, WorkerId, WorkerState,
};

use crate::addresses::WorkerAddress;
use crate::placement::Placements;
use crate::{Action, Controller, MembershipChange, RequestId, Response, numbering};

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
    address: Option<WorkerAddress>,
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
    /// Whether the topology is fixed, which it is once every slot has been filled.
    is_fixed: bool,
    is_formed: bool,
    /// Those that have found no free slot, and wait for the workers in their way to answer a probe.
    applicants: Vec<Applicant>,
}

struct Applicant {
    id: RequestId,
    registration: Registration,
    local_ip: IpAddr,
    probe: u64,
}

impl Slot {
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
        Self { slots, up: 0, is_fixed: false, is_formed: false, applicants: Vec::new() }
    }

    /// The slot of a process, if it is still in it.
    pub fn current(&mut self, who: Incarnation) -> Option<&mut Slot> {
        let slot = self.slots.get_mut(who.worker.index())?;
        (slot.incarnation == who.number && slot.is_taken()).then_some(slot)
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

    fn free(&self) -> impl Iterator<Item = WorkerId> {
        (0..).map(WorkerId).zip(&self.slots).filter(|(_, slot)| !slot.is_taken()).map(|(id, _)| id)
    }

    fn suits(&self, worker: WorkerId, new: &Registration) -> bool {
        let old = self.slots[worker.index()].registration.as_ref().filter(|_| self.is_fixed);
        new.slot.is_none_or(|slot| slot == worker)
            && new.devices > 0
            && old.is_none_or(|old| old.devices == new.devices && self.has_gpus_of(old, new))
    }

    /// XLA gathers the topology of several workers once, with the ordinal of each GPU in it.
    fn has_gpus_of(&self, old: &Registration, new: &Registration) -> bool {
        self.slots.len() == 1 || old.machine.first_gpu == new.machine.first_gpu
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

    fn choose_slot(&self, new: &Registration) -> Result<WorkerId> {
        let refuse = |why: String| Err(Error::new(Code::FailedPrecondition, why));
        let full = |why: String| Err(Error::new(Code::ResourceExhausted, why));
        let count = self.slots.len();
        // Until the topology is fixed, one that has left does not count: it may have been wrong.
        let mut members = self.slots.iter().filter(|slot| self.is_fixed || slot.is_taken());
        if let Some(Registration { engine, .. }) = members.find_map(|s| s.registration.as_ref())
            && *engine != new.engine
        {
            return refuse(format!("the cluster runs {engine}, and this worker {}", new.engine));
        }
        // A newcomer leaves the slots of others, who may be on their way back, for last.
        let is_elsewhere = |worker: &WorkerId| {
            let old = self.slots[worker.index()].registration.as_ref();
            old.is_some_and(|old| old.host != new.host)
        };
        let free = self.free().filter(|&worker| self.suits(worker, new));
        let best =
            free.min_by_key(|worker| (Some(*worker) != new.former_slot, is_elsewhere(worker)));
        let is_wanted = |worker| new.slot.is_none_or(|slot| slot == worker);
        match (best, new.slot) {
            (Some(worker), _) => Ok(worker),
            (_, Some(slot)) if slot.index() >= count => {
                refuse(format!("slot {slot} is not one of the cluster's, 0 to {}", count - 1))
            }
            _ if self.free().any(is_wanted) => {
                let gpus = new.machine.first_gpu.map(|first| {
                    format!(" that begin at GPU {first}: give it the --share of the lost worker")
                });
                let (devices, gpus) = (new.devices, gpus.unwrap_or_default());
                full(format!("no free slot is for a worker with {devices} devices{gpus}"))
            }
            (_, Some(slot)) => full(format!("slot {slot} is not a free one of the {count}")),
            (_, None) => full(format!("the cluster already has all its {count} workers")),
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

    /// Succeeds if a worker can take work, and else says why not.
    pub fn check_up(&self, worker: WorkerId) -> Result<()> {
        if self.membership.is_up(worker) {
            return Ok(());
        }
        let loss = self.slots().get(worker.index()).and_then(|slot| slot.loss.clone());
        Err(loss.unwrap_or_else(|| Error::new(Code::DataLoss, format!("worker {worker} was lost"))))
    }

    /// A worker may be back before its predecessor has been missed, as after a machine's reboot. So
    /// before it is found to be one too many, those in its way must answer or be lost.
    pub(crate) fn join(&mut self, id: RequestId, registration: Registration, local_ip: IpAddr) {
        if self.membership.choose_slot(&registration).is_ok() {
            return self.admit(id, registration, local_ip);
        }
        let rivals = self.up_workers().filter(|&w| self.membership.suits(w, &registration));
        let probe = self.probe(BTreeSet::from_iter(rivals));
        self.membership.applicants.push(Applicant { id, registration, local_ip, probe });
        self.review_applicants();
    }

    /// Decides on the applicants whose rivals have all answered.
    pub(crate) fn review_applicants(&mut self) {
        for applicant in std::mem::take(&mut self.membership.applicants) {
            let has_slot = self.membership.choose_slot(&applicant.registration).is_ok();
            if has_slot || self.probes.is_answered(applicant.probe) {
                self.probes.end(applicant.probe);
                self.admit(applicant.id, applicant.registration, applicant.local_ip);
            } else {
                self.membership.applicants.push(applicant);
            }
        }
    }

    pub(crate) fn ready(&mut self, worker: WorkerId, info: DeviceInfo) {
        let members = &mut self.membership;
        let slot = &mut members.slots[worker.index()];
        if !members.is_fixed || slot.state == WorkerState::Up {
            return;
        }
        (slot.state, slot.info) = (WorkerState::Up, Some(info));
        members.up += 1;
        if slot.loss.take().is_some() {
            self.actions.push_back(Action::Warn(format!("worker {worker} is up again")));
        }
        // From the end, since workers tend to come up in order.
        let forms = !members.is_formed && members.slots.iter().rev().all(|s| s.info.is_some());
        members.is_formed |= forms;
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
        self.vacate(who, cause, false);
    }

    /// The same for a worker that has notice, and is let go.
    pub(crate) fn release(&mut self, who: Incarnation, cause: &str) {
        self.vacate(who, cause, true);
    }

    fn vacate(&mut self, who: Incarnation, cause: &str, is_released: bool) {
        let (worker, Some(slot)) = (who.worker, self.membership.current(who)) else { return };
        let Registration { host, pid, .. } = slot.registration.as_ref().expect("it has joined");
        let (pid, story) = (*pid, slot.with_last_lines(*pid, cause));
        let message = format!("worker {worker} on {host} (pid {pid}) was lost: {story}");
        let error =
            Error { is_recoverable: true, ..Error::new(Code::DataLoss, message).on(worker) };
        let silence = self.config.heartbeat_interval() * slot.silent_beats.saturating_sub(1);
        let was_up = std::mem::replace(&mut slot.state, WorkerState::Lost) == WorkerState::Up;
        (slot.loss, slot.port) = (Some(error.clone()), None);
        (slot.stall, slot.straggler) = (None, None);
        self.stalls.forget(worker);
        self.membership.up -= usize::from(was_up);
        self.notices.workers.remove(&worker);
        self.actions.push_back(Action::Membership(if is_released {
            MembershipChange::Released { worker, error: error.clone() }
        } else {
            let (cause, error) = (cause.into(), error.clone());
            MembershipChange::Lost { worker, pid, cause, error, was_up }
        }));
        self.reform_team(worker);
        if self.membership.is_fixed {
            self.recovery.worker_down(worker, self.now, silence, cause);
            self.worker_lost(worker, error);
        }
        for applicant in &self.membership.applicants {
            self.probes.answered(applicant.probe, worker);
        }
        self.review_applicants();
    }

    /// Gives a worker a slot or refuses it, and welcomes it as soon as every slot has been filled.
    fn admit(&mut self, id: RequestId, registration: Registration, local_ip: IpAddr) {
        let (ip, is_settled) = (registration.ip, registration.is_advertised);
        let address = WorkerAddress { ip, is_settled, via: local_ip };
        let taken = self.slots().iter().filter(|slot| slot.is_taken());
        let chosen = self.membership.choose_slot(&registration).and_then(|worker| {
            taken.flat_map(|slot| &slot.address).try_for_each(|other| address.check(other))?;
            Ok(worker)
        });
        let worker = match chosen {
            Ok(worker) => worker,
            Err(error) => return self.respond(id, Err(error)),
        };
        let joined = MembershipChange::Joined(worker, registration.host.clone());
        let slot = &mut self.membership.slots[worker.index()];
        (slot.registration, slot.address) = (Some(registration), Some(address));
        (slot.state, slot.silent_beats) = (WorkerState::Starting, 0);
        slot.incarnation += 1;
        let number = slot.incarnation;
        self.respond(id, Ok(Response::Joined(Incarnation { worker, number })));
        self.actions.push_back(Action::Membership(joined));
        if self.membership.is_fixed {
            self.welcome([worker].into_iter());
        } else if self.membership.free().next().is_none() {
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
        let (epoch, silence_timeout) = (self.epoch, self.config.silence_timeout());
        for worker in workers {
            let topology = self.topology().clone();
            let slot = &mut self.membership.slots[worker.index()];
            let address = slot.address.as_mut().expect("it has just joined");
            address.settle(&all);
            let welcome = Welcome { worker, topology, epoch, ip: address.ip, silence_timeout };
            self.actions.push_back(Action::Welcome(welcome));
        }
    }
}
