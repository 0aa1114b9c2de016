//! Living on after SIGTERM, so that a script that was signalled at the same time can save.

use std::time::Duration;

use anyhow::Result;
use byway_server::Server;
use clap::Args;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::process::{is_ignored, say};

const VARIABLE: &str = "BYWAY_GRACE_PERIOD";

/// Longer than most schedulers wait before they kill, so that byway never cuts a save short.
const USUAL: Duration = Duration::from_secs(300);

const POLL: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Copy, Args)]
pub struct Grace {
    /// After SIGTERM, serve the clients that are connected for at most this long [default: 300]
    #[arg(long, value_name = "SECONDS", env = VARIABLE, value_parser = crate::flags::seconds)]
    #[arg(help_heading = "Cluster")]
    pub grace_period: Option<Duration>,
}

impl Grace {
    pub fn flag(self) -> Option<String> {
        self.grace_period.map(|period| format!("--grace-period={}", period.as_secs_f64()))
    }

    /// Tells a script's client package.
    pub fn hand_to(self, command: &mut std::process::Command) {
        command.envs(self.grace_period.map(|period| (VARIABLE, period.as_secs_f64().to_string())));
    }

    /// Catches SIGINT and SIGTERM from now on. What it gives resolves when a controller is to stop.
    ///
    /// One that is `attached` stays as long as its parent, unless a period has been given.
    pub fn controller(self, attached: bool) -> Result<impl AsyncFnOnce(&Server)> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        Ok(async move |server: &Server| {
            let preempted = async {
                terminate.recv().await;
                server.preempt();
                match (attached, self.grace_period) {
                    (true, None) => std::future::pending().await,
                    (true, Some(period)) => sleep(period).await,
                    (false, _) => self.outlast_clients(server).await,
                }
            };
            tokio::select! {
                _ = interrupt.recv(), if !attached => {}
                () = preempted => {}
            }
        })
    }

    /// Catches SIGTERM from now on, and gives a worker `notice` of it. What it gives resolves when
    /// the worker has had its time.
    pub fn worker(self, notice: watch::Sender<bool>) -> Result<impl Future<Output = ()>> {
        // A supervisor on this machine starts it with the signal ignored, and ends it by itself.
        let has_deadline = !is_ignored(libc::SIGTERM);
        let mut terminate = signal(SignalKind::terminate())?;
        Ok(async move {
            terminate.recv().await;
            notice.send_replace(true);
            if !has_deadline {
                return std::future::pending().await;
            }
            let period = self.grace_period.unwrap_or(USUAL);
            let seconds = period.as_secs_f32();
            say(format_args!(
                "byway: got SIGTERM; serving on while needed, for at most {seconds} s"
            ));
            sleep(period).await;
        })
    }

    /// Waits until there are no clients, or the period is over.
    async fn outlast_clients(self, server: &Server) {
        let period = self.grace_period.unwrap_or(USUAL);
        let wait = async {
            if server.clients() > 0 {
                let seconds = period.as_secs_f32();
                say(format_args!("byway: got SIGTERM; the clients have {seconds} s to finish"));
                while server.clients() > 0 {
                    sleep(POLL).await;
                }
            }
        };
        let _ = timeout(period, wait).await;
    }
}
