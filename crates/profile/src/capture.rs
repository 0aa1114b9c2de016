//! The worker's half of a trace.
//!
//! A trace lives on a thread of its own, since Python's tracer must be stopped where it was started.
//! That thread also cuts it at its limits, so a worker needs no help to stay within them.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use bytes::Bytes;
use byway_protocol::{Code, Error, Result, decode, encode};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, oneshot};

use crate::{Options, Process, compose};

/// The name of the worker's feature.
pub const FEATURE: &str = "profile";

/// A file is read in pieces of this size, so that heartbeats pass between them.
const PIECE_BYTES: usize = 1 << 20;

const CHECK_EVERY: Duration = Duration::from_millis(20);

/// The engine's own profiler.
pub trait Tracer: Send + Sync + 'static {
    /// Traces the whole process for as long as `during` runs, and gives the serialized XSpace.
    fn trace(&self, options: &Options, during: &mut (dyn FnMut() + Send)) -> Result<Bytes>;
}

/// What the controller asks of [`Capture`]. The number is that of the trace.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Replies with the time on the worker's clock.
    Clock,
    /// Starts a trace with these [`Options`] as JSON, in place of any earlier one.
    Start(u64, Process, String),
    /// Ends the trace, and replies with [`Stopped`].
    Stop(u64),
    /// Replies with a piece of the stopped trace's file, from this offset.
    Read(u64, usize),
    /// Ends the trace and forgets it.
    Discard(u64),
}

/// The reply to [`Request::Stop`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stopped {
    /// The size of the file.
    pub bytes: usize,
    /// Why the trace had ended before, if it was not by the duration that was asked for.
    pub cut: Option<String>,
}

/// The feature that traces a worker.
pub struct Capture {
    tracer: Arc<dyn Tracer>,
    trace: Mutex<Option<(u64, Stage)>>,
}

enum Stage {
    /// Dropping `stop` ends it.
    Running {
        stop: mpsc::Sender<()>,
        ended: oneshot::Receiver<Result<(Bytes, Stopped)>>,
    },
    Stopped(Bytes),
}

impl Capture {
    /// A feature that is not tracing.
    pub fn new(tracer: impl Tracer) -> Self {
        Self { tracer: Arc::new(tracer), trace: Mutex::default() }
    }

    /// Carries out an encoded [`Request`].
    pub async fn answer(&self, body: Bytes) -> Result<Bytes> {
        match decode(&body)? {
            Request::Clock => Ok(encode(&byway_spans::now_ns())),
            Request::Start(id, process, options) => {
                let options = Options::from_json(options.as_bytes())?;
                self.begin(id, process, options).await.map(|()| Bytes::new())
            }
            Request::Stop(id) => self.stop(id).await.map(|stopped| encode(&stopped)),
            Request::Read(id, offset) => match &*self.trace.lock().await {
                Some((own, Stage::Stopped(file))) if *own == id && offset < file.len() => {
                    Ok(file.slice(offset..file.len().min(offset + PIECE_BYTES)))
                }
                _ => Err(unknown()),
            },
            Request::Discard(id) => {
                let mut trace = self.trace.lock().await;
                discard(trace.take_if(|trace| trace.0 == id)).await;
                Ok(Bytes::new())
            }
        }
    }

    async fn begin(&self, id: u64, process: Process, options: Options) -> Result<()> {
        let mut trace = self.trace.lock().await;
        discard(trace.take()).await;
        let (stop, stopping) = mpsc::channel();
        let ((started, has_started), (end, ended)) = (oneshot::channel(), oneshot::channel());
        let tracer = self.tracer.clone();
        let body = move || drop(end.send(record(&*tracer, &process, &options, started, stopping)));
        std::thread::Builder::new().name("byway-profile".into()).spawn(body)?;
        if has_started.await.is_err() {
            return Err(ended.await.ok().and_then(Result::err).unwrap_or_else(broken));
        }
        *trace = Some((id, Stage::Running { stop, ended }));
        Ok(())
    }

    async fn stop(&self, id: u64) -> Result<Stopped> {
        let mut trace = self.trace.lock().await;
        let Some((_, Stage::Running { stop, ended })) = trace.take_if(|trace| trace.0 == id) else {
            return Err(unknown());
        };
        drop(stop);
        let (file, stopped) = ended.await.map_err(|_| broken())??;
        *trace = Some((id, Stage::Stopped(file)));
        Ok(stopped)
    }
}

/// Waits for the trace's end, because XLA runs one session at a time.
async fn discard(trace: Option<(u64, Stage)>) {
    if let Some((_, Stage::Running { stop, ended })) = trace {
        drop(stop);
        let _ = ended.await;
    }
}

/// Blocks until the trace is stopped or cut, and gives its file.
fn record(
    tracer: &dyn Tracer,
    process: &Process,
    options: &Options,
    started: oneshot::Sender<()>,
    stopping: mpsc::Receiver<()>,
) -> Result<(Bytes, Stopped)> {
    let (mut spans, mut is_late) = (Vec::new(), false);
    let mut channels = Some((started, stopping));
    let xla = tracer.trace(options, &mut || {
        let Some((started, stopping)) = channels.take() else { return };
        let began = Instant::now();
        byway_spans::start(options.limit());
        let _ = started.send(());
        while began.elapsed() < options.limit()
            && byway_spans::is_on()
            && stopping.recv_timeout(CHECK_EVERY.min(options.limit()))
                == Err(mpsc::RecvTimeoutError::Timeout)
        {}
        is_late = began.elapsed() >= options.limit();
        spans = byway_spans::stop();
    })?;
    let cut = if spans.len() >= byway_spans::MAX_SPANS {
        Some(format!("it reached {} spans", spans.len()))
    } else {
        let seconds = options.limit().as_secs();
        let advice = "ProfileOptions.duration_ms sets another limit";
        (is_late && options.duration_ms == 0).then(|| format!("it reached {seconds} s ({advice})"))
    };
    let file = compose(process, xla, spans, cut.as_slice())?;
    let bytes = file.len();
    Ok((file, Stopped { bytes, cut }))
}

fn unknown() -> Error {
    Error::new(Code::FailedPrecondition, "it was replaced, or another trace has taken over")
}

fn broken() -> Error {
    Error::new(Code::Unknown, "a bug in byway: the thread of a trace has panicked")
}
