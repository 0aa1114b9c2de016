//! How a worker gets a slot in a cluster.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Epoch, Topology, WorkerId};

/// What a worker tells the controller when it joins.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Registration {
    /// The slot that it wants, or `None` for any free one.
    pub slot: Option<WorkerId>,
    /// The slot that it had before it lost its controller, which it would like again.
    pub former_slot: Option<WorkerId>,
    /// Whether it leaves the slots to others until the cluster has had all its workers.
    pub is_spare: bool,
    /// The number of its supervisor, which can start a successor.
    pub supervisor: Option<u32>,
    /// How many devices it has.
    pub devices: u32,
    /// The name of its machine.
    pub host: String,
    /// Workers that name the same domain may be lost together.
    pub failure_domain: String,
    /// Its process id there.
    pub pid: u32,
    /// The address that its peers are to use. For one on loopback the controller may know better.
    pub ip: IpAddr,
    /// Whether its user has chosen that address.
    pub is_advertised: bool,
    /// What executes its programs, such as `jaxlib 0.12.1 cpu`. All workers must agree.
    pub engine: String,
    /// Where it runs.
    pub machine: Machine,
}

/// What a worker knows of its place on its machine.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Machine {
    /// The kernel's, which containers on one machine share. It is empty if it cannot be read.
    pub boot_id: String,
    /// All its addresses, any of which the worker's connections may come from.
    pub addresses: Vec<IpAddr>,
    /// The user who runs the worker.
    pub user: u32,
    /// The ordinal of the first of the worker's GPUs, among those that it sees.
    pub first_gpu: Option<u32>,
    /// Whether it has no GPUs of its own, and takes those of the worker that it follows there.
    pub takes_any_gpus: bool,
}

/// Who may connect to the ports that a worker's collectives listen on.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allowlist {
    /// Those who run workers on its machine.
    pub users: BTreeSet<u32>,
    /// Those of the machines that have workers.
    pub addresses: BTreeSet<IpAddr>,
}

/// The controller's answer to a [`Registration`], unless that is an error.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Admission {
    /// It is a spare until the next answer, and sends a heartbeat at this interval.
    Standby(Duration),
    /// It has a slot, and every other slot has been filled.
    Welcome(Welcome),
}

/// A worker's place in the cluster.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Welcome {
    /// The worker's slot.
    pub worker: WorkerId,
    /// The whole cluster.
    pub topology: Topology,
    /// The epoch in which it starts.
    pub epoch: Epoch,
    /// The address on which it is to listen.
    pub ip: IpAddr,
    /// How long a connection to another machine may be silent.
    pub silence_timeout: Duration,
    /// The ordinal of its first GPU.
    pub first_gpu: Option<u32>,
    /// The process that had those GPUs before, and holds their memory until it has ended.
    pub predecessor: Option<u32>,
}
