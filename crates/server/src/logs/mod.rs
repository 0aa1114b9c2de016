//! What workers print: kept in files, and passed on to terminals, clients and `byway logs`.
//!
//! A session's colocated Python sends its lines over the link, so they are here before its results
//! are. All else is read from the worker's stdout and stderr by a process that outlives it.

mod feed;
mod folder;

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use byway_protocol::{Code, Error, LogLine, LogRequest, Result, SessionId, WorkerId};
use futures_util::future::join_all;
use rustc_hash::FxHashMap;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use self::feed::Feed;
pub use self::feed::Reader;
pub use self::folder::LogFolder;

/// How long to wait for a reader that may be stuck.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Logs {
    files: Option<(LogFolder, Feed)>,
    echo: Option<Feed>,
    /// Whether the clients share this process's stderr, where they must not see a line twice.
    is_private: bool,
    sessions: FxHashMap<SessionId, Feed>,
    followers: Vec<(Option<WorkerId>, Feed)>,
    last_micros: u64,
}

impl Logs {
    pub fn keep_in(&mut self, folder: LogFolder) {
        let (feed, files) = (Feed::default(), folder.clone());
        let has_warned = std::sync::Once::new();
        serve(feed.reader(), move |lines| {
            if let Err(error) = files.append(lines) {
                let path = files.path().display();
                has_warned.call_once(|| tracing::warn!("cannot write the logs in {path}: {error}"));
            }
        });
        self.files = Some((folder, feed));
    }

    pub fn echo(&mut self, is_private: bool) {
        let feed = Feed::default();
        serve(feed.reader(), |lines| {
            let text = String::from_iter(lines.iter().map(|line| format!("{line}\n")));
            let _ = std::io::stderr().write_all(text.as_bytes());
        });
        (self.echo, self.is_private) = (Some(feed), is_private);
    }

    pub fn print(&mut self, worker: WorkerId, session: Option<SessionId>, text: &str) {
        let line = self.record(worker, text.into());
        let is_for = |id: SessionId| session.map_or(!self.is_private, |own| own == id);
        let feeds = self.sessions.iter().filter(|(id, feed)| is_for(**id) && feed.has_reader());
        let is_claimed = feeds.inspect(|(_, feed)| feed.push(&line)).count() > 0;
        self.echo.iter().filter(|_| !(self.is_private && is_claimed)).for_each(|e| e.push(&line));
    }

    pub fn note_loss(&mut self, worker: WorkerId, pid: u32, cause: &str) {
        let summary = cause.lines().next().unwrap_or_default();
        self.record(worker, format!("byway: pid {pid} was lost: {summary}"));
    }

    /// What the workers print for a session from now on.
    pub fn follow_session(&mut self, session: SessionId) -> Reader {
        self.sessions.entry(session).insert_entry(Feed::default()).get().reader()
    }

    pub fn end_session(&mut self, session: SessionId) {
        self.sessions.remove(&session);
    }

    /// What one worker, or all, print from now on.
    pub fn follow(&mut self, worker: Option<WorkerId>) -> Reader {
        let feed = Feed::default();
        let reader = feed.reader();
        self.followers.push((worker, feed));
        reader
    }

    /// The lines that have been printed until now.
    pub fn read(&self, request: LogRequest) -> impl Future<Output = Result<Vec<LogLine>>> + use<> {
        let folder = self.files.as_ref().map(|(folder, _)| folder.clone());
        let (until, flushed) = (self.last_micros, self.flush());
        async move {
            flushed.await;
            let lines = match folder {
                Some(folder) => spawn_blocking(move || folder.read(request, until)).await,
                None if request.follow => Ok(Ok(Vec::new())),
                None => {
                    return Err(Error::new(Code::FailedPrecondition, "this cluster keeps no logs"));
                }
            };
            Ok(lines.map_err(std::io::Error::other)??)
        }
    }

    /// Waits, but not for long, until all lines so far are in the files and on stderr.
    pub fn flush(&self) -> impl Future<Output = ()> + use<> {
        drain(self.files.iter().map(|(_, feed)| feed).chain(&self.echo).collect())
    }

    /// Waits, but not for long, until a session's client has taken all its lines so far.
    pub fn flush_session(&self, session: SessionId) -> impl Future<Output = ()> + use<> {
        drain(self.sessions.get(&session).into_iter().collect())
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

/// Gloo announces each group of devices, from several threads at once and so in pieces.
pub fn is_noise(text: &str) -> bool {
    text.is_empty() || ["[Gloo] Rank", "peer ranks"].iter().any(|noise| text.contains(noise))
}

fn drain(feeds: Vec<&Feed>) -> impl Future<Output = ()> + use<> {
    let drained = join_all(feeds.into_iter().map(Feed::drained));
    async { drop(timeout(DRAIN_TIMEOUT, drained).await) }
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
