//! How a plugin says what one run of its program does.

use std::sync::Arc;

use byway_array::DeviceList;
use byway_controller::{Plan, Value};
use byway_protocol::{Code, Error, Result, SessionId, Ticket, WorkerId};
use tokio::sync::oneshot;

use super::colocated;
use crate::driver::Core;

/// A compiled plugin program. It is dropped when the client drops it or its session ends.
pub trait Planner: Send + Sync {
    /// Its name.
    fn name(&self) -> String;

    /// The client refuses an argument that does not have as many shards as this list has devices.
    fn devices(&self) -> DeviceList;

    /// The arguments that a run consumes.
    fn donated(&self) -> Vec<u32> {
        Vec::new()
    }

    /// Whether a run only has its ticket stand for its argument, and so needs no plan.
    fn shows_ticket(&self) -> bool {
        false
    }

    /// Fills in the plan of one run, whose results must have the same types in every run. It is
    /// called within an update of the driver, so it must not block or start another.
    fn plan(&self, context: Context<'_>, plan: &mut Plan, args: Vec<Value>) -> Result<FinalStep>;
}

/// Who asks for a run.
pub struct Context<'a> {
    pub core: &'a mut Core,
    pub session: SessionId,
    /// The same for all runs from one thread of the client.
    pub stream: u64,
    pub ticket: Ticket,
}

/// What this process does once a plan's tasks and results are done, or one has failed.
pub enum FinalStep {
    None,
    Colocated(colocated::Call),
    /// Puts this label on an error, and lets another worker commit to the location from then on.
    Persistence {
        label: String,
        _committer: Option<Arc<WorkerId>>,
    },
    /// Waits for a trace to start or to be written. The plan's result may fail with its worker, and
    /// the other workers are traced all the same.
    Profile(oneshot::Receiver<Result<()>>),
}

impl FinalStep {
    /// Gives the run's status.
    pub async fn run(self, outcome: Result<()>) -> Result<()> {
        match self {
            Self::None => outcome,
            Self::Colocated(call) => outcome.map(|()| call.succeed()),
            Self::Persistence { label, .. } => outcome.map_err(|error| error.context(label)),
            Self::Profile(trace) => trace.await.unwrap_or_else(|_| {
                Err(Error::new(Code::FailedPrecondition, "this program's trace has ended"))
            }),
        }
    }
}
