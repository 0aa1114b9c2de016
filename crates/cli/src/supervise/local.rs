//! Keeps the processes of a cluster's workers and spares running on this machine.
//!
//! Each has a supervisor with a number, which starts another process when it has ended. Without
//! spares, that number is the slot of all its processes. With spares, only the first process asks
//! for a slot, and the later ones take whichever falls free.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use byway_protocol::WorkerId;
use byway_server::{MembershipChange, Process, Server};
use byway_transport::Address;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::Child;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::flags::cluster::Cluster;
use crate::flags::share::Share;
use crate::process;

/// A longer line of a worker's output is cut into several.
pub const LINE_BYTES: usize = 4096;

const FIRST_BACK_OFF: Duration = Duration::from_millis(250);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);

/// A process that starts would take CPU time from the recovery, if a spare has taken the slot.
const SPARE_DELAY: Duration = Duration::from_secs(1);

/// How long a worker that has been let go gets to exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// How many lines are kept of what a process prints while it has no slot.
const SPARE_LINES: usize = 8;

pub struct Supervisor {
    pub server: Server,
    pub cluster: Cluster,
    pub python: PathBuf,
    /// Becomes true when the workers are to be ended.
    pub stopping: watch::Receiver<bool>,
    /// The numbers of the supervisors that have stopped trying.
    given_up: Mutex<Vec<u32>>,
}

type Running<'a> = BoxFuture<'a, Result<Option<Ending>>>;

/// How one process ended.
struct Ending {
    /// Whether it was up, or was a spare that waited.
    was_well: bool,
    /// There is none if it left after a notice.
    cause: Option<String>,
}

impl Supervisor {
    pub fn new(
        server: Server,
        cluster: Cluster,
        python: PathBuf,
        stopping: watch::Receiver<bool>,
    ) -> Self {
        Self { server, cluster, python, stopping, given_up: Mutex::default() }
    }

    /// Keeps one process running until the cluster stops. Fails if a worker ends before the cluster
    /// has formed.
    pub async fn keep(self: Arc<Self>, number: u32) -> Result<()> {
        let Cluster { workers, spares, max_restarts, .. } = self.cluster;
        let own = Some(WorkerId(number)).filter(|_| number < workers);
        let later = own.filter(|_| spares == 0);
        let (mut failures, mut process) = (0, self.run(number, own).boxed());
        loop {
            let (ending, successor) = self.follow(number, later, process).await;
            let Some(Ending { was_well, cause }) = ending? else { return Ok(()) };
            let is_forming = own.is_some() && self.server.formed().now_or_never().is_none();
            if let (true, Some(cause)) = (is_forming, &cause) {
                bail!("worker {number} did not start: {cause}");
            }
            failures = if was_well || cause.is_none() { 0 } else { failures + 1 };
            if let Some(successor) = successor {
                process = successor;
                continue;
            }
            if failures >= max_restarts && !is_forming {
                let cause = cause.as_deref().unwrap_or("it left after a notice");
                let who = later.map_or("a spare".into(), |worker| format!("worker {worker}"));
                tracing::error!("{who} is not replaced again (--max-restarts {failures}): {cause}");
                self.give_up(Some(number));
                return Ok(());
            }
            let pause = match failures {
                0 if spares > 0 && self.server.missing().is_empty() => SPARE_DELAY,
                0 => Duration::ZERO,
                _ => FIRST_BACK_OFF.saturating_mul(1 << (failures - 1).min(16)),
            };
            if timeout(pause.min(LONGEST_BACK_OFF), self.stopped()).await.is_ok() {
                return Ok(());
            }
            process = self.run(number, if is_forming { own } else { later }).boxed();
        }
    }

    /// Notes that this supervisor has stopped trying, and tells the controller of all slots that
    /// will stay empty.
    pub fn give_up(&self, number: Option<u32>) {
        let mut given_up = self.given_up.lock().expect("nothing panics while it is held");
        given_up.extend(number);
        let empty = match self.cluster.spares as usize {
            0 => given_up.iter().copied().map(WorkerId).collect(),
            spares => {
                let mut missing = self.server.missing();
                missing.truncate(given_up.len().saturating_sub(spares));
                missing
            }
        };
        empty.into_iter().for_each(|worker| self.server.no_replacement(worker));
    }

    async fn stopped(&self) {
        let _ = self.stopping.clone().wait_for(|stopping| *stopping).await;
    }

    /// Waits for a process to end, and starts the next one early if the controller asks for that.
    async fn follow<'a>(
        &'a self,
        number: u32,
        slot: Option<WorkerId>,
        mut process: Running<'a>,
    ) -> (Result<Option<Ending>>, Option<Running<'a>>) {
        let mut events = self.server.events();
        let old = loop {
            tokio::select! {
                biased;
                ending = &mut process => return (ending, None),
                event = events.recv() => match event {
                    Ok(MembershipChange::SuccessorWanted(old)) if old.supervisor == Some(number) => break old,
                    _ => {}
                },
            }
        };
        let mut successor = self.run(number, slot).boxed();
        let failure = tokio::select! {
            biased;
            ending = &mut process => return (ending, Some(successor)),
            ending = &mut successor => ending.map(|ending| ending?.cause),
        };
        if let Some(cause) = failure.unwrap_or_else(|error| Some(format!("{error:#}"))) {
            tracing::error!("the successor of the worker on {old} did not start: {cause}");
        }
        self.server.no_successor(old);
        (process.await, None)
    }

    /// Runs one process to its end. Gives `None` if that came because the cluster is stopping.
    async fn run(&self, number: u32, mut slot: Option<WorkerId>) -> Result<Option<Ending>> {
        let mut events = self.server.events();
        let (mut child, output) =
            self.spawn(number, slot).context("cannot start a worker process")?;
        let pid = child.id().expect("it has not been waited for");
        let relay = tokio::spawn(relay(self.server.clone(), number, slot, pid, output));
        let is_own = |process: &Process| (process.supervisor, process.pid) == (Some(number), pid);
        let (mut was_well, mut has_joined, limit) = (false, false, self.cluster.start_timeout);
        let mut late = std::pin::pin!(sleep(limit));
        let cause = loop {
            tokio::select! {
                biased;
                () = self.stopped() => break None,
                event = events.recv() => match event {
                    Ok(MembershipChange::SpareWaiting(process)) if is_own(&process) => was_well = true,
                    Ok(MembershipChange::SpareLost(process, cause)) if is_own(&process) => break Some(cause),
                    Ok(MembershipChange::Joined(which, _)) if !has_joined && slot.is_none_or(|own| own == which) => {
                        has_joined = self.server.slot_of(number, pid).is_some();
                        if has_joined && std::mem::take(&mut was_well) {
                            late.as_mut().reset(Instant::now() + limit);
                        }
                        slot = slot.or_else(|| self.server.slot_of(number, pid));
                    }
                    Ok(MembershipChange::Up(which)) if has_joined && Some(which) == slot => was_well = true,
                    Ok(MembershipChange::Lost { pid: which, supervisor, cause, .. })
                        if (supervisor, which) == (Some(number), pid) => break Some(cause),
                    Ok(MembershipChange::Released { process, .. }) if is_own(&process) => {
                        tokio::spawn(await_exit(child, pid));
                        return Ok(Some(Ending { was_well: true, cause: None }));
                    }
                    _ => {}
                },
                status = child.wait() => break Some(format!("its process {}", process::describe(status?))),
                () = &mut late, if !was_well => break Some(format!("it was not up after {} s", limit.as_secs_f32())),
            }
        };
        kill_group(pid);
        let lines = timeout(Duration::from_millis(100), relay).await;
        if let Some((worker, cause)) = slot.zip(cause.as_ref()) {
            self.server.process_ended(worker, pid, cause);
        }
        let had_notice = child.wait().await?.success() && !was_well;
        let cause = cause.map(|cause| match (slot, lines) {
            (Some(worker), _) => self.server.with_last_lines(worker, pid, &cause),
            (None, Ok(Ok(lines))) => lines.iter().fold(cause, |text, line| text + "\n  " + line),
            (None, _) => cause,
        });
        Ok(cause.map(|cause| Ending { was_well, cause: (!had_notice).then_some(cause) }))
    }

    fn spawn(
        &self,
        number: u32,
        slot: Option<WorkerId>,
    ) -> std::io::Result<(Child, pipe::Receiver)> {
        let cluster = &self.cluster;
        let (reader, writer) = std::io::pipe()?;
        let mut command = process::byway(&self.python, "worker");
        command.args([
            format!("--join={}", Address::from(self.server.address())),
            format!(
                "--share={}",
                Share { index: slot.map_or(0, |slot| slot.0), count: cluster.workers }
            ),
            format!("--platform={}", cluster.platform),
            format!("--supervisor={number}"),
            "--no-rejoin".into(),
        ]);
        match slot {
            Some(worker) => command.arg(format!("--slot={worker}")),
            None => command.args(["--spare", "--any-share"]),
        };
        let credentials = self.server.local_credentials().map(|credentials| credentials.path());
        command.env("BYWAY_CREDENTIALS", credentials.unwrap_or("".as_ref()));
        command.args(cluster.devices_per_worker.map(|count| format!("--devices={count}")));
        command.args(cluster.memory_per_worker.map(|bytes| format!("--memory={bytes}")));
        command.args(cluster.failure_domain.iter().map(|name| format!("--failure-domain={name}")));
        crate::client_environment::POINTERS.iter().for_each(|name| _ = command.env_remove(name));
        command.env(super::log_forwarder::SUPERVISED, "1");
        command.env("PYTHONUNBUFFERED", "1").envs(cluster.worker_env.iter().cloned());
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        // A scheduler signals every process at once, and the script may still want to save.
        process::die_with_parent(process::ignore(&mut command, &[Signal::SIGINT, Signal::SIGTERM]));
        let child = tokio::process::Command::from(command).spawn()?;
        Ok((child, pipe::Receiver::from_owned_fd(reader.into())?))
    }
}

/// The group holds what colocated Python has started, such as a data loader's children.
fn kill_group(pid: u32) {
    let _ = killpg(Pid::from_raw(pid as i32), Signal::SIGKILL);
}

async fn await_exit(mut child: Child, pid: u32) {
    let _ = timeout(EXIT_TIMEOUT, child.wait()).await;
    kill_group(pid);
    let _ = child.wait().await;
}

/// Hands a worker's output to the controller, line by line. Gives the last lines of a spare.
async fn relay(
    server: Server,
    number: u32,
    mut slot: Option<WorkerId>,
    pid: u32,
    output: pipe::Receiver,
) -> VecDeque<String> {
    let mut lines = VecDeque::new();
    let (mut output, mut bytes) = (BufReader::new(output), Vec::new());
    while let Ok(1..) = (&mut output).take(LINE_BYTES as u64).read_until(b'\n', &mut bytes).await {
        lines.drain(..lines.len().saturating_sub(SPARE_LINES - 1));
        lines.push_back(String::from_utf8_lossy(&bytes).trim_end().to_owned());
        slot = slot.or_else(|| server.slot_of(number, pid));
        if let Some(worker) = slot {
            lines.drain(..).for_each(|line| server.log(worker, pid, &line));
        }
        bytes.clear();
        // A flood of lines must not starve the controller, which shares this thread.
        tokio::task::coop::consume_budget().await;
    }
    lines
}
