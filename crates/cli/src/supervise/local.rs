//! Keeps a worker process in each slot of a cluster on this machine.

use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use byway_protocol::WorkerId;
use byway_server::{MembershipChange, Server};
use byway_transport::Address;
use futures_util::FutureExt;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::Child;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::flags::cluster::Cluster;
use crate::flags::share::Share;
use crate::process;

/// A longer line of a worker's output is cut into several.
pub const LINE_BYTES: usize = 4096;

const FIRST_BACK_OFF: Duration = Duration::from_millis(250);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);

pub struct Supervisor {
    pub server: Server,
    pub cluster: Cluster,
    pub python: PathBuf,
    /// Becomes true when the workers are to be ended.
    pub stopping: watch::Receiver<bool>,
}

/// How one process ended.
struct Ending {
    was_up: bool,
    cause: String,
}

impl Supervisor {
    /// Fills one slot until the cluster stops. Fails if a worker ends before the cluster has formed.
    pub async fn keep(self: Arc<Self>, worker: WorkerId) -> Result<()> {
        let mut failures = 0;
        while let Some(Ending { was_up, cause }) = self.run(worker).await? {
            if self.server.formed().now_or_never().is_none() {
                bail!("worker {worker} did not start: {cause}");
            }
            failures = if was_up { 0 } else { failures + 1 };
            if failures >= self.cluster.max_restarts {
                tracing::error!(
                    "worker {worker} is not replaced again (--max-restarts {failures}): {cause}"
                );
                self.server.no_replacement(worker);
                break;
            }
            if failures > 0 {
                let pause = FIRST_BACK_OFF.saturating_mul(1 << (failures - 1).min(16));
                if timeout(pause.min(LONGEST_BACK_OFF), self.stopped()).await.is_ok() {
                    break;
                }
            }
        }
        Ok(())
    }

    async fn stopped(&self) {
        let _ = self.stopping.clone().wait_for(|stopping| *stopping).await;
    }

    /// Runs one process to its end. Gives `None` if that came because the cluster is stopping.
    async fn run(&self, worker: WorkerId) -> Result<Option<Ending>> {
        let mut events = self.server.events();
        let (mut child, output) = self.spawn(worker).context("cannot start a worker process")?;
        let pid = child.id().expect("it has not been waited for");
        let relay = tokio::spawn(relay(self.server.clone(), worker, pid, output));
        let (mut was_up, limit) = (false, self.cluster.start_timeout);
        let mut late = std::pin::pin!(sleep(limit));
        let cause = loop {
            tokio::select! {
                biased;
                () = self.stopped() => break None,
                status = child.wait() => break Some(format!("its process {}", process::describe(status?))),
                () = &mut late, if !was_up => break Some(format!("it was not up after {} s", limit.as_secs_f32())),
                event = events.recv() => match event {
                    Ok(MembershipChange::Up(which)) if which == worker => was_up = true,
                    Ok(MembershipChange::Lost { pid: which, cause, .. }) if which == pid => break Some(cause),
                    _ => {}
                },
            }
        };
        // The group holds what colocated Python has started, such as a data loader's children.
        let _ = killpg(Pid::from_raw(pid as i32), Signal::SIGKILL);
        let _ = timeout(Duration::from_millis(100), relay).await;
        cause.iter().for_each(|cause| self.server.process_ended(worker, pid, cause));
        child.wait().await?;
        let cause = cause.map(|cause| self.server.with_last_lines(worker, pid, &cause));
        Ok(cause.map(|cause| Ending { was_up, cause }))
    }

    fn spawn(&self, worker: WorkerId) -> std::io::Result<(Child, pipe::Receiver)> {
        let cluster = &self.cluster;
        let (reader, writer) = std::io::pipe()?;
        let mut command = process::byway(&self.python, "worker");
        command.args([
            format!("--join={}", Address::from(self.server.address())),
            format!("--slot={worker}"),
            format!("--share={}", Share { index: worker.0, count: cluster.workers }),
            format!("--platform={}", cluster.platform),
            "--no-rejoin".into(),
        ]);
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

/// Hands a worker's output to the controller, line by line.
async fn relay(server: Server, worker: WorkerId, pid: u32, output: pipe::Receiver) {
    let (mut output, mut bytes) = (BufReader::new(output), Vec::new());
    while let Ok(1..) = (&mut output).take(LINE_BYTES as u64).read_until(b'\n', &mut bytes).await {
        server.log(worker, pid, String::from_utf8_lossy(&bytes).trim_end());
        bytes.clear();
        // A flood of lines must not starve the controller, which shares this thread.
        tokio::task::coop::consume_budget().await;
    }
}
