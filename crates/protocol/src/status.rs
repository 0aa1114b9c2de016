//! The cluster's state, as `byway status --json` prints it.
//!
//! Users read these names, so a field may be added but never removed or renamed.
//! `docs/monitoring.md` says what each means.
#![allow(missing_docs)]

use serde::{Deserialize, Serialize};

use crate::{SessionId, WorkerId};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Status {
    pub controller: ControllerStatus,
    pub workers: Vec<WorkerStatus>,
    pub spares: Vec<SpareStatus>,
    pub clients: Vec<ClientStatus>,
    /// The losses of workers, newest first.
    pub failures: Vec<Failure>,
    /// The errors of ops, newest first.
    pub errors: Vec<RepeatedError>,
    /// Newest first.
    pub timeline: Vec<TimelineEvent>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ControllerStatus {
    pub pid: u32,
    pub version: String,
    pub epoch: u64,
    pub preempted: u8,
    pub relayed_bytes: u64,
    pub programs: ProgramCounts,
    pub calibrations: usize,
    pub seconds: f64,
    pub trace: Option<TraceStatus>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct ProgramCounts {
    pub requested: u64,
    pub compiled: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TraceStatus {
    pub seconds: f64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct WorkerStatus {
    pub id: WorkerId,
    pub pid: Option<u32>,
    pub host: Option<String>,
    pub failure_domain: Option<String>,
    pub address: Option<String>,
    pub leader: Option<WorkerId>,
    pub slice: u32,
    pub state: WorkerState,
    pub incarnation: u64,
    pub device_ids: Vec<u32>,
    pub bytes_in_use: u64,
    pub device_bytes_in_use: Vec<u64>,
    pub bytes_limit: u64,
    pub snapshot_bytes: u64,
    pub queued: usize,
    pub running: Option<String>,
    pub stalled: Option<String>,
    pub waiting_for: Vec<WorkerId>,
    pub straggling: Option<String>,
    pub slowdown: Option<f64>,
    pub finished_ops: u64,
    pub failed_ops: u64,
    pub busy_seconds: f64,
    pub abandoned_collectives: u32,
    pub io: IoCounters,
    pub collectives: CollectiveCounters,
    pub calibrations: u64,
    pub duplicated_bytes: u64,
    pub preempted: u8,
    pub notice: Option<String>,
    pub drains: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SpareStatus {
    pub pid: u32,
    pub host: String,
    pub devices: u32,
    pub slot: Option<WorkerId>,
    pub seconds: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TimelineEvent {
    /// In seconds since 1970.
    pub time: f64,
    pub kind: EventKind,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EventKind {
    Loss,
    Replacement,
    Recovery,
    Notice,
    Drain,
    Suspension,
    Preemption,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WorkerState {
    /// No process has taken the slot yet.
    #[default]
    Missing,
    /// A process has taken it, and its engine is not up yet.
    Starting,
    Up,
    Lost,
}

/// What a worker counts itself.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Counters {
    pub io: IoCounters,
    pub collectives: CollectiveCounters,
    pub calibrations: u64,
    pub duplicated_bytes: u64,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct IoCounters {
    pub read: IoTotals,
    pub write: IoTotals,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct IoTotals {
    pub requested_bytes: u64,
    pub raw_bytes: u64,
    pub seconds: f64,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct CollectiveCounters {
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ClientStatus {
    pub id: SessionId,
    pub address: Option<String>,
    pub pid: Option<u32>,
    pub seconds: f64,
    pub arrays: usize,
    pub executables: usize,
    pub queued: usize,
    pub recovery: RecoveryStatus,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RecoveryStatus {
    pub protection: Protection,
    pub unprotected_because: Option<String>,
    pub is_recovering: bool,
    pub is_suspended: bool,
    pub snapshots: u64,
    pub snapshot_age_seconds: Option<f64>,
    pub snapshot_bytes: u64,
    pub logged_ops: usize,
    pub logged_bytes: u64,
    pub recoveries: u64,
    pub lost_seconds: f64,
    pub goodput: f64,
}

/// The largest loss that a client is sure to recover from.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protection {
    #[default]
    None,
    /// Any one worker.
    Worker,
    /// All workers of any one failure domain.
    Domain,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Failure {
    /// In seconds since 1970.
    pub time: f64,
    pub message: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RepeatedError {
    /// Of its last occurrence, in seconds since 1970.
    pub time: f64,
    pub message: String,
    pub count: u64,
}
