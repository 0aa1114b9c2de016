//! What workers print: kept in files, and passed on to terminals, clients and `byway logs`.
//!
//! A session's colocated Python sends its lines over the link, so they are here before its results
//! are. All else is read from the worker's stdout and stderr by a process that outlives it.

mod feed;
mod folder;

use std::collections::VecDeque;
use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use byway_link::{Code, Error, LogLine, LogRequest, Output, Result, SessionId, WorkerId, encode};
use futures_util::future::join_all;
use rustc_hash::FxHashMap;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

pub use feed::{Feed, Reader};
pub use folder::LogFolder;

use crate::Server;
use crate::hub::{Hub, State};

/// How many of a lost worker's last lines its error carries.
const LAST_LINES: usize = 8;

/// How long to wait for a reader that may be stuck.
pub const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Logs {
    /// The newest lines of the process that printed last in each slot.
    tails: FxHashMap<WorkerId, (u32, VecDeque<String>)>,
    files: Option<(LogFolder, Feed)>,
    echo: Option<Feed>,
    /// Whether the clients share this process's stderr, where they must not see a line twice.
    is_private: bool,
    followers: Vec<(Option<WorkerId>, Feed)>,
    last_micros: u64,
}

impl Server {
    /// Keeps what the workers print in this folder.
    pub fn keep_logs(&self, folder: LogFolder) {
        let (feed, files) = (Feed::default(), folder.clone());
        let has_warned = std::sync::Once::new();
        serve(feed.reader(), move |lines| {
            if let Err(error) = files.append(lines) {
                let path = files.path().display();
                has_warned.call_once(|| tracing::warn!("cannot write the logs in {path}: {error}"));
            }
        });
        self.hub.lock().logs.files = Some((folder, feed));
    }

    /// Copies what the workers print to stderr. If the clients share that, each gets its own lines
    /// in its place.
    pub fn echo_logs(&self, is_private: bool) {
        let feed = Feed::default();
        serve(feed.reader(), |lines| drop(std::io::stderr().write_all(labelled(lines).as_bytes())));
        let logs = &mut self.hub.lock().logs;
        (logs.echo, logs.is_private) = (Some(feed), is_private);
    }

    /// Takes a line that a worker's process has printed.
    pub fn log(&self, worker: WorkerId, pid: u32, text: &str) {
        self.hub.lock().log(worker, pid, None, text);
    }

    /// `cause`, followed by the last lines of a worker's process.
    pub fn with_last_lines(&self, worker: WorkerId, pid: u32, cause: &str) -> String {
        self.hub.lock().logs.with_last_lines(worker, pid, cause)
    }

    /// Waits, but not for long, until all lines so far are in the files and on stderr.
    pub async fn flush_logs(&self) {
        flush(&self.hub).await;
    }
}

impl State {
    /// Takes what a session's colocated Python has printed.
    pub fn print(&mut self, worker: WorkerId, session: SessionId, lines: &[String]) {
        let pid = self.roster.seats[worker.index()].registration.as_ref().map_or(0, |r| r.pid);
        lines.iter().for_each(|text| self.log(worker, pid, Some(session), text));
    }

    fn log(&mut self, worker: WorkerId, pid: u32, session: Option<SessionId>, text: &str) {
        // Gloo announces each group of devices, from several threads at once and so in tatters.
        let is_noise =
            text.is_empty() || ["[Gloo] Rank", "peer ranks"].iter().any(|n| text.contains(n));
        if is_noise && session.is_none() {
            return;
        }
        let (owner, tail) = self.logs.tails.entry(worker).or_default();
        if std::mem::replace(owner, pid) != pid {
            tail.clear();
        }
        tail.drain(..tail.len().saturating_sub(LAST_LINES - 1));
        tail.push_back(text.into());
        let line = self.logs.record(worker, text.into());
        let is_private = self.logs.is_private;
        let is_for = |id: SessionId| session.map_or(!is_private, |own| own == id);
        let mut is_claimed = false;
        for (_, client) in self.sessions.iter().filter(|(id, _)| is_for(**id)) {
            if let Some(feed) = client.script.output.as_ref().filter(|feed| feed.has_reader()) {
                feed.push(&line);
                is_claimed = true;
            }
        }
        self.logs.echo.iter().filter(|_| !(is_private && is_claimed)).for_each(|e| e.push(&line));
    }
}

impl Logs {
    /// Enters a worker's loss in its log. Gives `cause`, followed by its last lines.
    pub fn lose(&mut self, worker: WorkerId, pid: u32, cause: &str) -> String {
        let summary = cause.lines().next().unwrap_or_default();
        self.record(worker, format!("byway: pid {pid} was lost: {summary}"));
        self.with_last_lines(worker, pid, cause)
    }

    fn with_last_lines(&self, worker: WorkerId, pid: u32, cause: &str) -> String {
        match self.tails.get(&worker).filter(|(owner, _)| *owner == pid) {
            Some((_, tail)) => {
                let lines: Vec<&str> = tail.iter().map(String::as_str).collect();
                format!("{cause}; its last output:\n  {}", lines.join("\n  "))
            }
            None => cause.into(),
        }
    }

    fn record(&mut self, worker: WorkerId, text: String) -> LogLine {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        self.last_micros = (now.as_micros() as u64).max(self.last_micros + 1);
        let line = LogLine { micros: self.last_micros, worker, text };
        self.files.iter().for_each(|(_, feed)| feed.push(&line));
        self.followers.retain(|(_, feed)| feed.has_reader());
        let wanting = self.followers.iter().filter(|(only, _)| only.is_none_or(|w| w == worker));
        wanting.for_each(|(_, feed)| feed.push(&line));
        line
    }
}

/// The call `logs.write`.
pub fn write(hub: &Arc<Hub>, Output { worker, pid, lines, has_ended }: Output) -> Result<Bytes> {
    check(hub, worker)?;
    let mut state = hub.lock();
    lines.iter().for_each(|text| state.log(worker, pid, None, text));
    if let Some(incarnation) = state.roster.incarnation_of(worker, pid).filter(|_| has_ended) {
        state.lose(worker, incarnation, "its process ended");
    }
    Ok(Bytes::new())
}

/// The call `logs.read`. If it asks to follow, `reader` gets all later lines.
pub async fn read(hub: &Hub, request: LogRequest, reader: &mut Option<Reader>) -> Result<Bytes> {
    request.worker.map_or(Ok(()), |worker| check(hub, worker))?;
    let (folder, until) = {
        let logs = &mut hub.lock().logs;
        if request.follow {
            let feed = Feed::default();
            *reader = Some(feed.reader());
            logs.followers.push((request.worker, feed));
        }
        (logs.files.as_ref().map(|(folder, _)| folder.clone()), logs.last_micros)
    };
    flush(hub).await;
    let lines = match folder {
        Some(folder) => spawn_blocking(move || folder.read(request, until)).await,
        None if request.follow => Ok(Ok(Vec::new())),
        None => return Err(Error::new(Code::FailedPrecondition, "this cluster keeps no logs")),
    };
    Ok(encode(&lines.map_err(std::io::Error::other)??))
}

/// The lines as users see them.
pub fn labelled(lines: &[LogLine]) -> String {
    lines.iter().map(|line| format!("[worker {}] {}\n", line.worker, line.text)).collect()
}

fn check(hub: &Hub, worker: WorkerId) -> Result<()> {
    let count = hub.options.workers;
    let unknown = || Error::invalid(format!("there is no worker {worker} among the {count}"));
    (worker.0 < count).then_some(()).ok_or_else(unknown)
}

async fn flush(hub: &Hub) {
    let drained: Vec<_> = {
        let Logs { files, echo, .. } = &hub.lock().logs;
        files.iter().map(|(_, feed)| feed).chain(echo).map(Feed::drained).collect()
    };
    let _ = timeout(PATIENCE, join_all(drained)).await;
}

/// A blocked file or stderr must not stop the controller's thread.
fn serve(reader: Reader, write: impl Fn(&[LogLine]) + Send + Sync + 'static) {
    let write = Arc::new(write);
    tokio::spawn(async move {
        while let Some(lines) = reader.take().await {
            let write = write.clone();
            let _ = spawn_blocking(move || write(&lines)).await;
        }
    });
}
