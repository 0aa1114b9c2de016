//! Finds the workers that are steadily slower than their peers at the same programs.
//!
//! Each worker adds up the time of its launches by program, without their waits for other workers.
//! It is asked for those sums once in each *period*, so a launch costs the controller nothing more.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use byway_protocol::{Command, LaunchTimes, ProgramId, WorkerId};

use crate::{Action, Controller};

/// How many periods make one `--stall-warning`.
const PERIODS_PER_WARNING: u32 = 6;

/// A worker is reported after so many slow periods in a row, and no longer after so many others.
const STEADY_PERIODS: u32 = 3;

/// A period is slow if the worker took at least so many times as long as its peers,
const LEAST_RATIO: f64 = 1.25;

/// and the difference is at least this part of the period.
const LEAST_SHARE: f64 = 0.05;

/// By how much a worker is slower than its peers.
#[derive(Debug, Clone)]
pub struct Straggler {
    /// Its time for the programs that they share, divided by their median time.
    pub ratio: f64,
    /// The same in words, with the program that makes the most difference.
    pub message: String,
}

#[derive(Default)]
pub struct Stragglers {
    /// When the workers were last asked, and the position of the last launch by then.
    asked: Option<(Instant, u64)>,
    times: BTreeMap<ProgramId, Vec<(WorkerId, LaunchTimes)>>,
    /// For each worker, how many periods in a row have contradicted what its slot says.
    streaks: BTreeMap<WorkerId, u32>,
}

/// One worker's period, in microseconds.
#[derive(Default)]
struct Comparison {
    own: f64,
    peers: f64,
    /// The most time that one program has lost, its name, and both times for one launch of it.
    worst: (f64, Arc<str>, f64, f64),
}

impl Stragglers {
    pub fn forget(&mut self, worker: WorkerId) {
        self.streaks.remove(&worker);
        self.times.values_mut().for_each(|times| times.retain(|(of, _)| *of != worker));
    }
}

impl Controller {
    pub(crate) fn take_times(&mut self, worker: WorkerId, all: Vec<LaunchTimes>) {
        for times in all.into_iter().filter(|times| times.launches > 0) {
            self.stalls.stragglers.times.entry(times.program).or_default().push((worker, times));
        }
    }

    pub(super) fn review_stragglers(&mut self) {
        let (now, newest) = (self.now, self.queue.last_position);
        let (asked, position) = *self.stalls.stragglers.asked.get_or_insert((now, 0));
        let period = now - asked;
        if period < self.config.stall_warning / PERIODS_PER_WARNING || self.workers.len() < 2 {
            return;
        }
        self.stalls.stragglers.asked = Some((now, newest));
        if self.sessions.is_empty() {
            self.stalls.stragglers.streaks.clear();
            self.membership.slots.iter_mut().for_each(|slot| slot.straggler = None);
        }
        let is_busy = newest > position || self.workers.iter().any(|worker| worker.load > 0);
        if is_busy {
            self.send(self.up_workers().collect(), Command::LaunchTimes);
        }
        for (worker, Comparison { own, peers, worst }) in self.compare_times() {
            let is_slow = own >= LEAST_RATIO * peers
                && own - peers >= LEAST_SHARE * period.as_micros() as f64;
            let slot = &mut self.membership.slots[worker.index()];
            let streak = self.stalls.stragglers.streaks.entry(worker).or_default();
            let was_slow = slot.straggler.is_some();
            *streak = if is_slow == was_slow { 0 } else { *streak + 1 };
            let changes = *streak >= STEADY_PERIODS;
            if is_slow && (was_slow || changes) {
                let (ratio, (_, label, own, peers)) = (own / peers.max(1.0), worst);
                let (own, peers) = (own / 1e3, peers / 1e3);
                let message = format!(
                    "worker {worker} takes {ratio:.1} times as long as its peers: {label} takes it \
                     {own:.1} ms, and them {peers:.1} ms"
                );
                self.actions.extend(changes.then(|| Action::Warn(message.clone())));
                slot.straggler = Some(Straggler { ratio, message });
            } else if changes {
                slot.straggler = None;
                self.actions.push_back(Action::Warn(format!("worker {worker} keeps up again")));
            }
            *streak %= STEADY_PERIODS;
        }
    }

    /// Takes the times that have come in. A worker that shared no program with another is left out.
    fn compare_times(&mut self) -> BTreeMap<WorkerId, Comparison> {
        let mut all = BTreeMap::<_, Comparison>::new();
        let mean = |times: &LaunchTimes| times.micros as f64 / times.launches as f64;
        for (program, mut times) in std::mem::take(&mut self.stalls.stragglers.times) {
            // A worker that was slow to answer may have done so twice.
            times.sort_by_key(|(worker, _)| *worker);
            times.dedup_by_key(|(worker, _)| *worker);
            let Some(loaded) = self.programs.get(&program).filter(|_| times.len() > 1) else {
                continue;
            };
            let shares = &loaded.placement.shares;
            // A callback is the client's time, and more devices may take longer.
            if loaded.program.callbacks.is_some() || shares.iter().any(|s| s.0 != shares[0].0) {
                continue;
            }
            times.sort_by(|a, b| mean(&a.1).total_cmp(&mean(&b.1)));
            for (n, (worker, own)) in times.iter().enumerate() {
                let middle = (times.len() - 1) / 2;
                let median = mean(&times[middle + usize::from(n <= middle)].1);
                let (sum, count) = (all.entry(*worker).or_default(), own.launches as f64);
                (sum.own, sum.peers) = (sum.own + own.micros as f64, sum.peers + median * count);
                let lost = (mean(own) - median) * count;
                if lost > sum.worst.0 {
                    sum.worst = (lost, loaded.label.clone(), mean(own), median);
                }
            }
        }
        all
    }
}
