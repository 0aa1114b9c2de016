//! What a worker says of work that takes long, so that the controller can tell who holds it up.

use serde::{Deserialize, Serialize};

use crate::{OpId, ProgramId, WorkerId};

/// The most runs of workers that a message names.
const NAMED_RUNS: usize = 8;

/// The feature that replies with a worker's [`Threads`].
pub const STACKS: &str = "stacks";

/// How far one worker has come with an op.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// The op.
    pub op: OpId,
    /// What it is doing now.
    pub phase: Phase,
    /// Rises whenever a task has moved bytes, or a launch has heard from a peer.
    pub steps: u64,
}

/// What an unanswered op is doing on one worker.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// It has not arrived there, or waits for its inputs.
    #[default]
    Blocked,
    /// Only this worker can bring it further.
    Running,
    /// Some of its devices wait for other devices, and some do not.
    PartlyWaiting,
    /// It waits for other workers.
    Waiting,
}

/// A program's launches on one worker since it was last asked.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct LaunchTimes {
    /// The program.
    pub program: ProgramId,
    /// How many have succeeded.
    pub launches: u64,
    /// How long they took together, without their waits for other workers.
    pub micros: u64,
}

/// A worker's Python threads.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Threads {
    /// The frames of each thread that has any, outermost first.
    pub stacks: Vec<Vec<String>>,
    /// Whether one of them would not let go of the GIL.
    pub is_gil_held: bool,
}

/// Workers in rising order as a message names them: `worker 1`, or `workers 0, 1, 4-9`.
pub fn name_workers(workers: &[WorkerId]) -> String {
    let mut runs = workers.chunk_by(|a, b| a.0 + 1 == b.0);
    let name = |run: &[WorkerId]| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        few => Vec::from_iter(few.iter().map(ToString::to_string)).join(", "),
    };
    let names = Vec::from_iter(runs.by_ref().take(NAMED_RUNS).map(name)).join(", ");
    match (workers.len(), runs.map(<[_]>::len).sum::<usize>()) {
        (1, _) => format!("worker {names}"),
        (_, 0) => format!("workers {names}"),
        (_, more) => format!("workers {names} and {more} more"),
    }
}
