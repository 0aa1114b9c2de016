//! A bounded queue of log lines for one reader. A slow reader loses lines and holds up nobody.

use std::sync::Arc;

use byway_protocol::{LogLine, WorkerId};
use tokio::sync::watch;

const MOST_BYTES: usize = 8 << 20;

/// What a line takes beside its text.
const LINE_OVERHEAD: usize = 64;

/// The writing end. Dropping it ends the reader.
#[derive(Default)]
pub struct Feed(Reader);

#[derive(Clone, Default)]
pub struct Reader(Arc<watch::Sender<Queue>>);

#[derive(Default)]
struct Queue {
    lines: Vec<LogLine>,
    bytes: usize,
    /// How many lines did not fit, and the time and worker of the last.
    dropped: Option<(u64, u64, WorkerId)>,
    /// How many lines have been queued, and how many of those the reader has come back from.
    pushed: u64,
    handled: u64,
    is_closed: bool,
}

impl Feed {
    pub fn reader(&self) -> Reader {
        self.0.clone()
    }

    pub fn has_reader(&self) -> bool {
        Arc::strong_count(&self.0.0) > 1
    }

    pub fn push(&self, line: &LogLine) {
        self.0.0.send_modify(|queue| {
            if queue.bytes < MOST_BYTES {
                queue.bytes += line.text.len() + LINE_OVERHEAD;
                queue.pushed += 1;
                queue.lines.push(line.clone());
            } else {
                let count = queue.dropped.map_or(0, |dropped| dropped.0);
                queue.dropped = Some((count + 1, line.micros, line.worker));
            }
        });
    }

    /// Waits until the reader has dealt with all that has been pushed so far.
    pub fn drained(&self) -> impl Future<Output = ()> + use<> {
        let mut queue = self.0.0.subscribe();
        let pushed = queue.borrow().pushed;
        async move { drop(queue.wait_for(|queue| queue.is_closed || queue.handled >= pushed).await) }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.0.0.send_modify(|queue| queue.is_closed = true);
    }
}

impl Reader {
    /// The next lines, or `None` at the end. Asking says that the earlier ones have been dealt with.
    pub async fn take(&self) -> Option<Vec<LogLine>> {
        self.0.send_modify(|queue| queue.handled = queue.pushed - queue.lines.len() as u64);
        let is_ready = |queue: &Queue| queue.is_closed || !queue.lines.is_empty();
        drop(self.0.subscribe().wait_for(is_ready).await);
        let mut lines = Vec::new();
        self.0.send_modify(|queue| {
            (lines, queue.bytes) = (std::mem::take(&mut queue.lines), 0);
            lines.extend(queue.dropped.take().map(|(count, micros, worker)| {
                let text = format!("byway: {count} lines came too fast and were left out");
                LogLine { micros, worker, text }
            }));
        });
        (!lines.is_empty()).then_some(lines)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_slow_reader_is_told_how_many_lines_it_lost() {
        let feed = Feed::default();
        let line = LogLine { micros: 1, worker: WorkerId(0), text: "x".repeat(MOST_BYTES / 2) };
        (0..5).for_each(|_| feed.push(&line));
        let lines = feed.reader().take().now_or_never().unwrap().unwrap();
        assert_eq!(lines[..2], [line.clone(), line]);
        assert_eq!(lines[2].text, "byway: 3 lines came too fast and were left out");
        assert!(feed.drained().now_or_never().is_none());
        assert!(feed.reader().take().now_or_never().is_none());
        assert!(feed.drained().now_or_never().is_some());
    }
}
