//! Living on after SIGTERM, so that a script that was signalled at the same time can save.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use byway_protocol::AdminRequest;
use byway_server::Server;
use byway_transport::AdminClient;
use byway_worker::{End, Features, Options, Platform};
use clap::Args;
use tokio::signal::unix::{SignalKind, signal};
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
                    (false, _) => self.drain(async || server.clients() > 0).await,
                }
            };
            tokio::select! {
                _ = interrupt.recv(), if !attached => {}
                () = preempted => {}
            }
        })
    }

    /// Runs a worker. Gives `None` if it has ended after SIGTERM.
    pub async fn worker(
        self,
        options: Options,
        platform: Arc<dyn Platform>,
        features: Features,
    ) -> Result<Option<End>> {
        let is_preempted = options.is_preempted.clone();
        // A supervisor on this machine has it ignored, and decides by itself.
        let is_caught = !is_ignored(libc::SIGTERM);
        let mut terminate = is_caught.then(|| signal(SignalKind::terminate())).transpose()?;
        let (controller, credentials) = (options.controller.clone(), options.credentials.clone());
        let preempted = async {
            terminate.as_mut()?.recv().await;
            is_preempted.store(true, Relaxed);
            let mut link = None;
            let mut count_clients = async || {
                let client = match &mut link {
                    Some(client) => client,
                    None => {
                        link.insert(AdminClient::connect(&controller, credentials.as_ref()).await?)
                    }
                };
                client.call::<usize>(&AdminRequest::CountClients).await
            };
            self.drain(async || count_clients().await.is_ok_and(|count| count > 0)).await;
            Some(())
        };
        Ok(tokio::select! {
            end = byway_worker::run(options, platform, features) => {
                (!is_preempted.load(Relaxed)).then_some(end)
            }
            Some(()) = preempted => None,
        })
    }

    /// Waits until there are no clients, or the period is over.
    async fn drain(self, mut has_clients: impl AsyncFnMut() -> bool) {
        let period = self.grace_period.unwrap_or(USUAL);
        let wait = async {
            if has_clients().await {
                let seconds = period.as_secs_f32();
                say(format_args!("byway: got SIGTERM; the clients have {seconds} s to finish"));
                while has_clients().await {
                    sleep(POLL).await;
                }
            }
        };
        let _ = timeout(period, wait).await;
    }
}
