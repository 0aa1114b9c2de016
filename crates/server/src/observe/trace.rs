//! The controller's half of a trace: starts it on the workers, and collects their files.
//!
//! A cluster has one trace at a time, because a process has. It ends when its owner drops it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use byway_profile::{
    Clock, FEATURE, Options, Process, Profile, Request, Stopped, compose, measure_offset,
};
use byway_protocol::{Code, Error, Result, TraceClock, TraceStatus, WorkerId, decode, encode};
use byway_spans::{MAX_SPANS, now_ns};
use futures_util::future::join_all;
use parking_lot::Mutex;

use crate::driver::Driver;
use crate::state::secret;

/// A worker that takes longer to start or to hand over its file is left out.
const START_TIMEOUT: Duration = Duration::from_secs(20);
const STOP_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Tracer {
    driver: Driver,
    newest: Arc<Mutex<Option<Claim>>>,
}

struct Claim {
    id: u64,
    began: Instant,
    limit: Duration,
    origin_ns: i64,
    run: Option<String>,
    is_held: bool,
}

/// What to trace.
pub struct Scope {
    pub options: Options,
    pub workers: Vec<WorkerId>,
    pub has_controller: bool,
    /// The name of the run folder, if it is known.
    pub run: Option<String>,
}

/// A running trace.
pub struct Trace {
    tracer: Tracer,
    id: u64,
    origin_ns: i64,
    has_controller: bool,
    workers: Vec<(WorkerId, Process)>,
    warnings: Vec<String>,
}

impl Tracer {
    pub fn new(driver: Driver) -> Self {
        Self { driver, newest: Arc::default() }
    }

    /// The running trace.
    pub fn status(&self) -> Option<TraceStatus> {
        let newest = self.newest.lock();
        let held = newest.as_ref().filter(|claim| claim.is_held);
        held.map(|claim| TraceStatus { seconds: claim.began.elapsed().as_secs_f64() })
    }

    pub fn clock(&self) -> Option<TraceClock> {
        let newest = self.newest.lock();
        let Claim { origin_ns, run, .. } = newest.as_ref()?;
        Some(TraceClock { now_ns: now_ns(), origin_ns: *origin_ns, run: run.clone() })
    }

    /// Returns once the workers are recording. Those that cannot be reached are left out.
    pub async fn start(&self, scope: Scope) -> Result<Trace> {
        Trace::start(self, scope).await
    }

    fn claim(&self, scope: &Scope) -> Result<(u64, i64)> {
        let mut slot = self.newest.lock();
        // An owner that hangs must not keep the cluster from being traced for ever.
        let is_live = |claim: &&Claim| {
            claim.is_held && claim.began.elapsed() < claim.limit.saturating_add(STOP_TIMEOUT)
        };
        if let Some(other) = slot.as_ref().filter(is_live) {
            let seconds = other.began.elapsed().as_secs();
            let message = format!(
                "the cluster is already being traced, since {seconds} s ago, \
                 and only one trace can run at a time"
            );
            return Err(Error::new(Code::FailedPrecondition, message));
        }
        let (id, origin_ns, limit) = (secret(), now_ns(), scope.options.limit());
        let run = scope.run.clone();
        *slot = Some(Claim { id, began: Instant::now(), limit, origin_ns, run, is_held: true });
        byway_spans::start(limit);
        Ok((id, origin_ns))
    }

    /// Does `action` unless another trace has taken over.
    fn if_own<T>(&self, id: u64, action: impl FnOnce(&mut Claim) -> T) -> Option<T> {
        self.newest.lock().as_mut().filter(|claim| claim.id == id).map(action)
    }
}

impl Trace {
    async fn start(tracer: &Tracer, scope: Scope) -> Result<Self> {
        let (id, origin_ns) = tracer.claim(&scope)?;
        // An underscore keeps these names apart from the client's file, which has its host's.
        let process = |worker| Process {
            name: format!("byway_worker_{worker}"),
            clock: Clock { origin_ns, ..Clock::default() },
        };
        let mut trace = Self {
            tracer: tracer.clone(),
            id,
            origin_ns,
            has_controller: scope.has_controller,
            workers: scope.workers.iter().map(|&worker| (worker, process(worker))).collect(),
            warnings: Vec::new(),
        };
        let options = scope.options.to_json();
        let starts = trace.workers.iter().map(|(worker, process)| {
            within(START_TIMEOUT, trace.start_worker(*worker, process.clone(), options.clone()))
        });
        for (worker, outcome) in scope.workers.into_iter().zip(join_all(starts).await) {
            match outcome {
                Ok(()) => {}
                Err(error) if matches!(error.code, Code::DataLoss | Code::Unavailable) => {
                    trace.workers.retain(|(other, _)| *other != worker);
                    trace.warnings.push(missing(worker, &error));
                    drop(trace.ask(worker, Request::Discard(id)));
                }
                Err(error) => return Err(error.context(format!("cannot trace worker {worker}"))),
            }
        }
        Ok(trace)
    }

    /// Gives the files of all processes that have one, and whether a worker's was lost on the way.
    pub async fn stop(mut self) -> (Profile, bool) {
        let spans = self.tracer.if_own(self.id, |_| byway_spans::stop()).unwrap_or_default();
        let mut profile = Profile { files: Vec::new(), warnings: self.warnings.split_off(0) };
        let stops =
            self.workers.iter().map(|(worker, _)| within(STOP_TIMEOUT, self.collect(*worker)));
        for ((worker, process), outcome) in self.workers.iter().zip(join_all(stops).await) {
            match outcome {
                Ok((file, cut)) => {
                    profile.files.push((process.file_name(), file));
                    let tell = |why| format!("the trace of worker {worker} was cut short: {why}");
                    profile.warnings.extend(cut.map(tell));
                }
                Err(error) => profile.warnings.push(missing(*worker, &error)),
            }
        }
        let has_lost = profile.files.len() < self.workers.len();
        if self.has_controller {
            if spans.len() >= MAX_SPANS {
                let cut = format!("the controller's trace was cut short at {MAX_SPANS} spans");
                profile.warnings.push(cut);
            }
            let clock = Clock { origin_ns: self.origin_ns, ..Clock::default() };
            let process = Process { name: "byway_controller".into(), clock };
            let (name, warnings) = (process.file_name(), profile.warnings.clone());
            let file = move || compose(&process, Bytes::new(), spans, &warnings);
            let file = tokio::task::spawn_blocking(file).await.expect("it does not panic");
            profile.files.push((name, file.expect("an empty trace is well formed")));
        }
        (profile, has_lost)
    }

    async fn start_worker(
        &self,
        worker: WorkerId,
        mut process: Process,
        options: String,
    ) -> Result<()> {
        let read = || async { decode(&self.ask(worker, Request::Clock).await?) };
        (process.clock.offset_ns, process.clock.error_ns) = measure_offset(read).await?;
        self.ask(worker, Request::Start(self.id, process, options)).await.map(drop)
    }

    async fn collect(&self, worker: WorkerId) -> Result<(Bytes, Option<String>)> {
        let Stopped { bytes, cut } = decode(&self.ask(worker, Request::Stop(self.id)).await?)?;
        let mut file = BytesMut::new();
        while file.len() < bytes {
            let piece = self.ask(worker, Request::Read(self.id, file.len())).await?;
            file.extend_from_slice(&piece);
        }
        Ok((file.freeze(), cut))
    }

    fn ask(
        &self,
        worker: WorkerId,
        request: Request,
    ) -> impl Future<Output = Result<Bytes>> + use<> {
        self.tracer.driver.ask_feature(worker, FEATURE, encode(&request))
    }
}

/// It must not happen within an update of the driver.
impl Drop for Trace {
    fn drop(&mut self) {
        for (worker, _) in &self.workers {
            drop(self.ask(*worker, Request::Discard(self.id)));
        }
        self.tracer.if_own(self.id, |claim| {
            claim.is_held = false;
            byway_spans::stop()
        });
    }
}

async fn within<T>(limit: Duration, step: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Error::new(Code::Unavailable, format!("no answer in {} s", limit.as_secs()));
    tokio::time::timeout(limit, step).await.map_err(late)?
}

fn missing(worker: WorkerId, error: &Error) -> String {
    format!("the profile has no file of worker {worker}: {error}")
}
