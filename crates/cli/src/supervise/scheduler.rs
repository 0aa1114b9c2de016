//! Has Ray or Slurm place a cluster's workers. `byway._schedulers` talks to them.
//!
//! That is a child process. It reads a plan, then a line for each order to a supervisor, and stops
//! the workers when its stdin closes. It prints a line for each thing that a supervisor gives up.

use std::collections::HashMap;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use byway_server::{MembershipChange, Process};
use byway_transport::{Address, Credentials};
use clap::Args;
use futures_util::FutureExt;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use super::local::Supervisor;
use super::preemption::Grace;
use crate::flags::cluster::Cluster;
use crate::process;

/// How long the scheduler gets to end the workers.
const STOPPING: Duration = Duration::from_secs(8);

#[derive(Debug, Args)]
#[command(next_help_heading = "Scheduler")]
pub struct Scheduler {
    /// Have Ray place and restart the workers, on the Ray cluster that this machine is part of or
    /// the one at ADDRESS
    #[arg(long, value_name = "ADDRESS", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "auto", group = "scheduled")]
    ray: Option<String>,
    /// What each worker reserves on Ray; may be repeated [default: CPU=1, and its GPUs]
    #[arg(long, value_name = "NAME=AMOUNT", value_parser = resource, requires = "ray")]
    ray_resource: Vec<(String, f64)>,
    /// How Ray lays the workers out on its nodes [default: PACK]
    #[arg(long, value_name = "STRATEGY", requires = "ray", ignore_case = true)]
    #[arg(value_parser = ["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"])]
    ray_strategy: Option<String>,
    /// Under srun, make each task a worker, and the first one the rest as well. They meet in a
    /// folder that all nodes share [default: ~/.cache/byway/slurm]
    #[arg(long, value_name = "FOLDER", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "~/.cache/byway/slurm", group = "scheduled")]
    slurm: Option<PathBuf>,
    /// The name or address at which the workers of Ray or Slurm reach this machine
    #[arg(long, value_name = "HOST", requires = "scheduled")]
    controller_host: Option<Address>,
}

/// The flag of a worker that a scheduler has placed.
#[derive(Debug, Args)]
pub struct Tether {
    /// Be killed when the parent, which has this id, ends
    #[arg(long, hide = true)]
    parent: Option<i32>,
}

/// A cluster that a scheduler places.
pub struct Placement {
    scheduler: Scheduler,
    grace: Grace,
    pub credentials: Credentials,
    /// The same as text.
    secret: String,
}

impl Scheduler {
    /// Under Slurm, counts the workers, and turns every task but the first into one.
    pub fn take_role(&self, cluster: &mut Cluster, python: &Path) -> Result<()> {
        let Some(folder) = &self.slurm else { return Ok(()) };
        let number = |name| std::env::var(name).ok()?.parse::<u32>().ok();
        let (task, tasks) = number("SLURM_PROCID").zip(number("SLURM_STEP_NUM_TASKS")).context(
            "--slurm is for the tasks of srun, as in `srun --ntasks=4 byway run --slurm -- …`",
        )?;
        let spares = cluster.spares;
        ensure!(spares < tasks, "--spares is {spares}, but srun has only {tasks} tasks");
        let workers = std::mem::replace(&mut cluster.workers, tasks - spares);
        let and_spares =
            if spares > 0 { format!(" and --spares is {spares}") } else { String::new() };
        ensure!(
            [1, cluster.workers].contains(&workers),
            "--workers is {workers}{and_spares}, but srun has {tasks} tasks"
        );
        if task > 0 {
            let mut command = helper(python, "slurm-task");
            let error = command.arg(folder).arg(cluster.start_timeout.as_secs().to_string()).exec();
            return Err(error).context("cannot start a worker");
        }
        Ok(())
    }

    /// Makes credentials for this one cluster, unless it has some. Must run within the runtime.
    pub fn placement(self, grace: Grace, given: Option<&Credentials>) -> Result<Option<Placement>> {
        if self.ray.is_none() && self.slurm.is_none() {
            return Ok(None);
        }
        // Slurm may send these to every process, to warn the script.
        for kind in [SignalKind::user_defined1(), SignalKind::user_defined2()] {
            drop(signal(kind)?);
        }
        let (credentials, secret) = match given {
            Some(given) => (given.clone(), std::fs::read_to_string(given.path())?),
            None => {
                let (mut file, secret) = (NamedTempFile::new()?, Credentials::generate()?);
                file.write_all(secret.as_bytes())?;
                (Credentials::load(file.path())?, secret)
            }
        };
        Ok(Some(Placement { scheduler: self, grace, credentials, secret }))
    }
}

impl Tether {
    pub fn tie(&self) -> Result<()> {
        if let Some(parent) = self.parent {
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            ensure!(nix::unistd::getppid().as_raw() == parent, "its parent has ended");
        }
        Ok(())
    }
}

impl Placement {
    /// Keeps all slots filled until the cluster stops. Fails if the cluster cannot form.
    pub async fn keep(self, supervisor: Arc<Supervisor>) -> Result<()> {
        let Supervisor { server, cluster, python, stopping, .. } = &*supervisor;
        let name = if self.scheduler.ray.is_some() { "Ray" } else { "Slurm" };
        let (mut events, mut stopping) = (server.events(), stopping.clone());
        let plan = self.plan(cluster, server.open_to_other_hosts().await?);
        let mut command = helper(python, &name.to_lowercase());
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        process::ignore(&mut command, &[Signal::SIGTTOU]);
        let mut child = tokio::process::Command::from(command).kill_on_drop(true).spawn()?;
        let mut orders = child.stdin.take().expect("it is piped");
        let mut reports = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let is_formed = || server.formed().now_or_never().is_some();
        let mut late = std::pin::pin!(sleep(cluster.start_timeout));
        let mut awaited = HashMap::new();
        let watch = async {
            orders.write_all(format!("{plan}\n").as_bytes()).await?;
            loop {
                tokio::select! {
                    _ = stopping.wait_for(|stopping| *stopping).map(drop) => return Ok(()),
                    () = &mut late, if !is_formed() => ensure!(
                        is_formed(),
                        "{name} has not brought up all workers in {} s (--start-timeout)",
                        cluster.start_timeout.as_secs_f32()
                    ),
                    event = events.recv() => if let Ok(change) = event {
                        if let Some(order) = order(&change) {
                            let _ = orders.write_all(format!("{order}\n").as_bytes()).await;
                        }
                        match change {
                            MembershipChange::SuccessorWanted(old) => drop(awaited.insert(old.supervisor, old)),
                            // A supervisor may have given up before its worker was missed.
                            MembershipChange::Lost { .. } => supervisor.give_up(None),
                            _ => {}
                        }
                    },
                    report = reports.next_line() => {
                        let report = report?.with_context(|| format!("lost touch with {name}"))?;
                        // `byway._schedulers.plan.Failure`.
                        let (cause, number, is_successor): (String, Option<u32>, bool) =
                            serde_json::from_str(&report).unwrap_or((report, None, false));
                        if !is_formed() && number.is_none_or(|number| number < cluster.workers) {
                            bail!("{cause}");
                        }
                        if !server.is_preempted() {
                            tracing::error!("{cause}");
                        }
                        match is_successor {
                            true => awaited.remove(&number).into_iter().for_each(|old| server.no_successor(old)),
                            false => supervisor.give_up(number),
                        }
                    }
                }
            }
        };
        let outcome = watch.await;
        server.stop();
        drop(orders);
        let _ = timeout(STOPPING, child.wait()).await;
        outcome
    }

    /// `byway._schedulers.plan.Plan`.
    fn plan(&self, cluster: &Cluster, listener: std::net::SocketAddr) -> Value {
        let Scheduler { ray, ray_resource, ray_strategy, slurm, controller_host } = &self.scheduler;
        let bound = Some(listener.ip()).filter(|ip| !ip.is_unspecified()).map(|ip| ip.to_string());
        let mut flags = vec![format!("--platform={}", cluster.platform)];
        flags.extend(cluster.devices_per_worker.map(|count| format!("--devices={count}")));
        flags.extend(cluster.memory_per_worker.map(|bytes| format!("--memory={bytes}")));
        flags.extend(cluster.failure_domain.iter().map(|name| format!("--failure-domain={name}")));
        flags.extend(self.grace.flag());
        let is_gpu = ["cuda", "gpu", "rocm"].contains(&cluster.platform.as_str());
        json!({
            "host": controller_host.as_ref().map(|address| address.host.clone()).or(bound),
            "port": listener.port(),
            "credentials": self.secret,
            "workers": cluster.workers,
            "spares": cluster.spares,
            "gpus": if is_gpu { cluster.devices_per_worker.unwrap_or(1) } else { 0 },
            "flags": flags,
            "variables": cluster.worker_env,
            "max_restarts": cluster.max_restarts,
            "ray_address": ray,
            "ray_resources": ray_resource,
            "ray_strategy": ray_strategy.as_deref().unwrap_or("PACK").to_uppercase(),
            "slurm_folder": slurm.as_ref().map(|folder| folder.to_string_lossy()),
        })
    }
}

/// What a change asks of a supervisor, as `byway._schedulers.plan.Order`.
fn order(change: &MembershipChange) -> Option<Value> {
    let (verb, supervisor, pid) = match change {
        MembershipChange::Lost { supervisor, pid, .. } => ("end", supervisor, pid),
        MembershipChange::SpareLost(Process { supervisor, pid, .. }, _) => ("end", supervisor, pid),
        MembershipChange::Released { process, .. } => {
            ("release", &process.supervisor, &process.pid)
        }
        MembershipChange::SuccessorWanted(old) => ("succeed", &old.supervisor, &old.pid),
        _ => return None,
    };
    Some(json!([verb, (*supervisor)?, pid]))
}

fn helper(python: &Path, role: &str) -> Command {
    let mut command = Command::new(python);
    command.args(["-P", "-m", "byway._schedulers", role]);
    // It must outlive a signal that reaches every process, also while Python starts.
    process::ignore(
        &mut command,
        &[Signal::SIGINT, Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR2],
    );
    command
}

fn resource(text: &str) -> Result<(String, f64), String> {
    let (name, amount) = text.rsplit_once('=').unwrap_or_default();
    let amount = amount.trim().parse().ok().filter(|amount| (0.0..f64::MAX).contains(amount));
    let amount =
        amount.filter(|_| !name.is_empty()).ok_or("expected NAME=AMOUNT, such as CPU=4")?;
    Ok((name.into(), amount))
}
